#include "reference/numbers.h"

#include <math.h>
#include <string.h>

const char *dtype_name(ffn_dtype dtype) {
  return dtype == FFN_FLOAT32 ? "float32" : dtype == FFN_FLOAT16 ? "float16" : "bfloat16";
}

// libm's ilogb and ldexp would take a fifth of the tests' time.
static int exponent_of(double value) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return (int)(bits >> 52 & 2047) - 1023;
}

static double power_of_two(int exponent) {
  double value = 0;
  memcpy(&value, &(uint64_t){(uint64_t)(exponent + 1023) << 52}, sizeof value);
  return value;
}

double round_to(ffn_dtype dtype, double value) {
  const int fraction_bits = dtype == FFN_FLOAT32 ? 23 : dtype == FFN_FLOAT16 ? 10 : 7;
  const int max_exponent = dtype == FFN_FLOAT16 ? 15 : 127, min_exponent = 1 - max_exponent;
  const int exponent = exponent_of(value) < min_exponent ? min_exponent : exponent_of(value);
  if (exponent > max_exponent) return value * INFINITY;
  const double shift = power_of_two(exponent - fraction_bits + 52);  // its last place is the type's
  const double rounded = fabs(value) + shift - shift;
  return copysign(rounded < power_of_two(max_exponent + 1) ? rounded : INFINITY, value);
}

double read_element(ffn_dtype dtype, const void *data, int64_t index) {
  if (dtype == FFN_FLOAT32) return ((const float *)data)[index];
  const uint32_t bits = ((const uint16_t *)data)[index];
  if (dtype == FFN_BFLOAT16) {
    float value = 0;
    memcpy(&value, &(uint32_t){bits << 16}, sizeof value);
    return value;
  }
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double sign = 1 - 2 * (double)(bits >> 15);
  if (exponent == 31) return fraction ? NAN : sign * INFINITY;
  return sign * 0x1p-24 * (double)(exponent ? (int64_t)(1024 + fraction) << (exponent - 1) : fraction);
}

static uint16_t float16_bits(double value) {
  const int sign = signbit(value) ? 0x8000 : 0;
  const double size = fabs(value);
  if (!isfinite(value)) return (uint16_t)(sign | (isnan(value) ? 0x7e00 : 0x7c00));
  if (size < 0x1p-14) return (uint16_t)(sign | (int)(size * 0x1p24));
  const int exponent = exponent_of(size);
  return (uint16_t)(sign | (exponent + 15) << 10 | ((int)(size * power_of_two(10 - exponent)) - 1024));
}

void write_element(ffn_dtype dtype, void *data, int64_t index, double value) {
  const float rounded = (float)round_to(dtype, value);
  uint32_t bits = 0;
  memcpy(&bits, &rounded, sizeof bits);
  if (dtype == FFN_FLOAT32)
    ((float *)data)[index] = rounded;
  else
    ((uint16_t *)data)[index] = dtype == FFN_BFLOAT16 ? (uint16_t)(bits >> 16) : float16_bits(rounded);
}
