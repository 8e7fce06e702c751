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
