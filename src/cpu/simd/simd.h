// The vector vocabulary that kernels are written in. The build names one instruction set's header in FFN_SIMD_HEADER.
//
// Each header defines `vec` (LANES floats, with + - * /), REGISTERS, SIMD(name) for external symbols, and:
//   vec_splat(f)                  f in every lane
//   vec_load(dtype, p)            LANES elements, widened
//   vec_load_half(dtype, p, h)    half h of 2·LANES elements, split in the middle or, if SPLITS_BFLOAT16_BY_PARITY and
//                                 the type is that, into even and odd
//   vec_store(dtype, p, v)        rounds to nearest even
//   vec_store_halves(dtype, p, a, b, streaming)
//                                 the inverse of vec_load_half. If streaming, p is on a cache line and the caches are
//                                 bypassed, until finish_streaming()
//   vec_round(dtype, v)           what a store and a load would give
//   vec_accumulate(&sum, a, b)    sum += a·b, in place and all in registers
//   vec_add_to(&sum, v)           sum += v, where the compiler cannot choose which of two NaNs survives
//   vec_fma(a, b, c)              a·b + c
//   vec_min, vec_max(limit, v)    a NaN in v stays
//   vec_max_as_integers(a, b)     compares their bits as int32_t
//   vec_abs(v)
//   vec_if_negative(v, a, b)      a where v < 0, else b; either for -0 and NaN
//   vec_all_above(v, limit)       whether every lane is; a NaN is not
//   vec_multiply_tiny(a, b)       a·b, with the same bits, and no slower if any of the three is subnormal
//   vec_shift_into_exponent(v)    the bits of v, shifted left by 23
//   vec_unzip(a, b, odd)          the even or the odd lanes of a, and then of b
//   vec_swap(v, distance)         lane i takes lane i ^ distance
//   vec_sum(v)                    the sum of the lanes, in a fixed order
//   vec_transpose(v[LANES])
// If it defines HAS_MASKS, also vec_load_masked and vec_store_masked, which are as below. If it defines
// HAS_STORE_BFLOAT16, also vec_try_store_bfloat16, a faster vec_store_two that may decline.
#pragma once

#include <string.h>

#include "common.h"

#define UNROLL _Pragma("GCC unroll 32")

#include FFN_SIMD_HEADER

// Calls an always-inline function with its first argument, a dtype, made constant.
#define WITH_DTYPE(function, dtype, ...)                          \
  ((dtype) == FFN_BFLOAT16  ? function(FFN_BFLOAT16, __VA_ARGS__) \
   : (dtype) == FFN_FLOAT16 ? function(FFN_FLOAT16, __VA_ARGS__)  \
                            : function(FFN_FLOAT32, __VA_ARGS__))

enum { CACHE_LINE = 64 };

FFN_INLINE vec vec_zero(void) { return vec_splat(0); }
FFN_INLINE vec vec_load_floats(const float *p) { return vec_load(FFN_FLOAT32, p); }
FFN_INLINE void vec_store_floats(float *p, vec v) { vec_store(FFN_FLOAT32, p, v); }

FFN_INLINE void prefetch_to_l1(const void *p) { __builtin_prefetch(p, 0, 3); }
FFN_INLINE void prefetch_to_l2(const void *p) { __builtin_prefetch(p, 0, 2); }

// Every chip that prefers the first level has AVX-512, so the other loops are spared the branch.
FFN_INLINE void prefetch_stream(bool to_l1, const void *p) {
  if (LANES == 16 && to_l1)
    prefetch_to_l1(p);
  else
    prefetch_to_l2(p);
}

// Copies `count` elements that lie `stride` apart into a dense array.
FFN_INLINE void gather_elements(ffn_dtype dtype, void *to, const void *from, int64_t stride, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    memcpy(ffn_element(to, dtype, i), ffn_element(from, dtype, i * stride), (size_t)ffn_dtype_bytes(dtype));
}

#ifndef HAS_MASKS
// Fewer than LANES elements; the other lanes are zero.
FFN_INLINE vec vec_load_masked(ffn_dtype dtype, const void *p, int64_t count) {
  float dense[LANES] = {0};
  gather_elements(dtype, dense, p, 1, count);
  return vec_load(dtype, dense);
}

FFN_INLINE void vec_store_masked(ffn_dtype dtype, void *p, vec v, int64_t count) {
  float dense[LANES];
  vec_store(dtype, dense, v);
  gather_elements(dtype, p, dense, 1, count);
}
#endif

// Up to LANES elements with any stride; the other lanes are zero. Nothing beyond them is read.
FFN_INLINE vec vec_gather(ffn_dtype dtype, const void *p, int64_t stride, int64_t count) {
  if (stride == 1) return count >= LANES ? vec_load(dtype, p) : vec_load_masked(dtype, p, ffn_max(count, 0));
  float dense[LANES] = {0};
  gather_elements(dtype, dense, p, stride, ffn_min(count, LANES));
  return vec_load(dtype, dense);
}

// Stores the first `count` lanes, or all if there are fewer.
FFN_INLINE void vec_store_first(ffn_dtype dtype, void *p, vec v, int64_t count) {
  if (count >= LANES)
    vec_store(dtype, p, v);
  else if (count > 0)
    vec_store_masked(dtype, p, v, count);
}

// The same for the lanes of two vectors.
FFN_INLINE void vec_store_two(ffn_dtype dtype, void *p, vec first, vec second, int64_t count) {
#ifdef HAS_STORE_BFLOAT16
  if (dtype == FFN_BFLOAT16 && vec_try_store_bfloat16(p, first, second, count)) return;
#endif
  vec_store_first(dtype, p, first, count);
  vec_store_first(dtype, ffn_element(p, dtype, LANES), second, count - LANES);
}
