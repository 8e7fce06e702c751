// What the decoders of every quantised format share.
#pragma once

#include <math.h>

// An element that is scale · code - offset. `value` is rounded to float32, as its owner's decoder gives it. A kernel
// that scales a group's sum adds the two parts up separately, so its error follows `reach`, the sum of their sizes.
typedef struct {
  double value, reach;
} decoded;

static inline decoded scaled_code(double scale, double code, double zero, double minimum) {
  return (decoded){(float)(scale * (code - zero) - minimum), fabs(scale) * (fabs(code) + fabs(zero)) + fabs(minimum)};
}

static inline double e2m1_value(int code) {
  static const double values[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return values[code];
}

static inline double e4m3_value(int byte) {
  const int exponent = byte >> 3 & 15, fraction = byte & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  return (byte & 128 ? -0x1p-9 : 0x1p-9) * (exponent ? (8 + fraction) << (exponent - 1) : fraction);
}
