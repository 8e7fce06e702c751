// AVX-512 with its bfloat16 dot product. Kernels built with this are given pairs of bfloat16 disguised as float32,
// which they only ever move and accumulate.
#pragma once

#include <immintrin.h>

#define SIMD(name) name##_avx512_bf16
#define TAKES_PAIRS true

FFN_INLINE void vec_accumulate(__m512 *sum, __m512 a, __m512 b) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
}

#include "cpu/simd/avx512.h"

// From two floats that are bfloat16.
FFN_INLINE vec vec_join_bfloat16(vec even, vec odd) {
  return _mm512_or_ps(_mm512_castsi512_ps(_mm512_srli_epi32(_mm512_castps_si512(even), 16)), odd);
}
