// AVX-512 with its bfloat16 dot product. Main loops built with this are given pairs of bfloat16 disguised as float32,
// which they only ever move and accumulate.
#pragma once

#include <immintrin.h>

#define SIMD(name) name##_avx512_bf16
#define TAKES_PAIRS true

FFN_INLINE void vec_accumulate(__m512 *sum, __m512 a, __m512 b) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
}

#include "cpu/simd/avx512.h"

// The instruction that rounds gives vec_store's bits, except for the classes that it leaves to that.
#define HAS_STORE_TWO
FFN_INLINE void vec_store_two(ffn_dtype dtype, void *p, vec first, vec second) {
  enum { SUBNORMAL_OR_NAN = 0xa1 };
  if (dtype == FFN_BFLOAT16 && _kortestz_mask16_u8(_mm512_fpclass_ps_mask(first, SUBNORMAL_OR_NAN),
                                                   _mm512_fpclass_ps_mask(second, SUBNORMAL_OR_NAN))) {
    _mm512_storeu_si512(p, (__m512i)_mm512_cvtne2ps_pbh(second, first));
  } else {
    vec_store(dtype, p, first);
    vec_store(dtype, ffn_element(p, dtype, LANES), second);
  }
}

// From two floats that are bfloat16.
FFN_INLINE vec vec_join_bfloat16(vec even, vec odd) {
  return _mm512_or_ps(_mm512_castsi512_ps(_mm512_srli_epi32(_mm512_castps_si512(even), 16)), odd);
}

// Up to 2 · LANES bfloat16 with any stride, as they are; the others are zero.
FFN_INLINE vec vec_gather_pairs(const void *p, int64_t stride, int64_t count) {
  count = ffn_min(count, 2 * (int64_t)LANES);
  if (stride == 1 && count == 2 * (int64_t)LANES) return _mm512_loadu_ps(p);
  if (stride == 1) return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16((__mmask32)((1ULL << count) - 1), p));
  uint16_t dense[2 * LANES] = {0};
  for (int64_t i = 0; i < count; i++) memcpy(&dense[i], ffn_element(p, FFN_BFLOAT16, i * stride), sizeof *dense);
  return _mm512_loadu_ps(dense);
}
