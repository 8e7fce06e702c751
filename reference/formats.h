// The values of quantised weights, defined from their formats and sharing no code with the kernels.
#pragma once

#include "reference/numbers.h"

// An element that is scale · code - offset. `value` is rounded to float32, as its owner's decoder gives it. A kernel
// that scales a group's sum adds the two parts up separately, so its error follows `reach`, the sum of their sizes.
typedef struct {
  double value, reach;
} decoded;

static inline decoded scaled_code(double scale, double code, double zero, double minimum) {
  const double size = scale < 0 ? -scale : scale, steps = (code < 0 ? -code : code) + (zero < 0 ? -zero : zero);
  return (decoded){(float)(scale * (code - zero) - minimum), size * steps + (minimum < 0 ? -minimum : minimum)};
}

double e2m1_value(int code);
double e4m3_value(int byte);

// These take a weight in the host's memory with every stride, its block and its row step filled in. Indices that are
// out of range are clamped.

// One row, with its columns as they are stored.
void reference_decode_row(const ffn_weight *weight, int64_t expert, int64_t row, decoded *out);

// The column of the logical weight, and so of x, that a stored column is.
int64_t reference_logical_column(const ffn_weight *weight, int64_t expert, int64_t stored);
