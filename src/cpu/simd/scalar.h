// The vocabulary of simd.h in plain C.
#pragma once

#include <math.h>

#include "formats/numbers.h"

#define SIMD(name) name##_scalar
typedef float vec;
enum { LANES = 1, REGISTERS = 16 };

FFN_INLINE uint32_t narrow_float16(float value) {
  const uint32_t sign = ffn_bits_of_float(value) >> 16 & 0x8000, magnitude = ffn_bits_of_float(fabsf(value));
  if (isnan(value)) return sign | 0x7e00;
  if (fabsf(value) >= 65520) return sign | 0x7c00;
  // Next to 0.5, floats are spaced like subnormal halves, so the addition does the rounding.
  if (fabsf(value) < 0x1p-14F) return sign | (ffn_bits_of_float(fabsf(value) + 0.5F) - ffn_bits_of_float(0.5F));
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

FFN_INLINE vec vec_splat(float value) { return value; }

FFN_INLINE vec vec_load(ffn_dtype dtype, const void *p) {
  float value = 0;
  uint16_t half = 0;
  if (dtype == FFN_FLOAT32) {
    memcpy(&value, p, sizeof value);
    return value;
  }
  memcpy(&half, p, sizeof half);
  return dtype == FFN_FLOAT16 ? ffn_widen_float16(half) : ffn_float_of_bits((uint32_t)half << 16);
}

enum { SPLITS_BFLOAT16_BY_PARITY = false };

FFN_INLINE vec vec_load_half(ffn_dtype dtype, const void *p, int half) {
  return vec_load(dtype, ffn_element(p, dtype, half));
}

FFN_INLINE void vec_store(ffn_dtype dtype, void *p, vec v) {
  if (isnan(v)) v = NAN;  // whose sign would else follow the order of operands, which the compiler picks for each loop
  if (dtype == FFN_FLOAT32) {
    memcpy(p, &v, sizeof v);
  } else {
    const uint16_t half = (uint16_t)(dtype == FFN_FLOAT16 ? narrow_float16(v) : ffn_to_bfloat16(v));
    memcpy(p, &half, sizeof half);
  }
}

FFN_INLINE void vec_store_halves(ffn_dtype dtype, void *p, vec a, vec b, bool streaming) {
  (void)streaming;
  vec_store(dtype, p, a);
  vec_store(dtype, ffn_element(p, dtype, 1), b);
}

FFN_INLINE void finish_streaming(void) {}

FFN_INLINE vec vec_round(ffn_dtype dtype, vec v) {
  vec_store(dtype, &v, v);
  return vec_load(dtype, &v);
}

FFN_INLINE void vec_accumulate(vec *sum, vec a, vec b) { *sum += a * b; }
FFN_INLINE void vec_add_to(vec *sum, vec v) { *sum += v; }
FFN_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
FFN_INLINE vec vec_min(vec limit, vec v) { return limit < v ? limit : v; }
FFN_INLINE vec vec_max(vec limit, vec v) { return limit > v ? limit : v; }
FFN_INLINE vec vec_max_as_integers(vec a, vec b) {
  return (int32_t)ffn_bits_of_float(a) > (int32_t)ffn_bits_of_float(b) ? a : b;
}
FFN_INLINE vec vec_abs(vec v) { return fabsf(v); }
FFN_INLINE vec vec_if_negative(vec v, vec a, vec b) { return v < 0 ? a : b; }
FFN_INLINE bool vec_all_above(vec v, vec limit) { return v > limit; }

FFN_INLINE vec vec_multiply_tiny(vec a, vec b) {
  const volatile double exact = (double)a * b;  // or the compiler would multiply the floats
  return (float)exact;
}

FFN_INLINE vec vec_shift_into_exponent(vec v) { return ffn_float_of_bits(ffn_bits_of_float(v) << 23); }
FFN_INLINE vec vec_unzip(vec a, vec b, bool odd) { return odd ? b : a; }
FFN_INLINE vec vec_swap(vec v, int distance) { return (void)distance, v; }
FFN_INLINE float vec_sum(vec v) { return v; }
FFN_INLINE void vec_transpose(const vec v[LANES]) { (void)v; }
