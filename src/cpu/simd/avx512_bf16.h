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

FFN_INLINE __mmask32 first_halves(int64_t count) { return (__mmask32)((1ULL << count) - 1); }

// The instruction that rounds gives vec_store's bits, except for the classes that this declines.
#define HAS_STORE_BFLOAT16
FFN_INLINE bool vec_try_store_bfloat16(void *p, vec first, vec second, int64_t count) {
  enum { SUBNORMAL_OR_NAN = 0xa1 };
  const bool is_ordinary = _kortestz_mask16_u8(_mm512_fpclass_ps_mask(first, SUBNORMAL_OR_NAN),
                                               _mm512_fpclass_ps_mask(second, SUBNORMAL_OR_NAN));
  if (__builtin_expect(!is_ordinary, false)) return false;
  const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(second, first);
  if (count >= 2 * (int64_t)LANES)
    _mm512_storeu_si512(p, halves);
  else if (count > LANES)
    _mm512_mask_storeu_epi16(p, first_halves(count), halves);
  else
    _mm256_mask_storeu_epi16(p, first_lanes(count), _mm512_castsi512_si256(halves));
  return true;
}

// Pairs of an element of each, from their lower or their upper halves.
FFN_INLINE vec vec_zip_bfloat16(vec evens, vec odds, bool upper) {
  const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i sources = _mm512_add_epi32(lanes, _mm512_set1_epi32(upper ? LANES : 0));
  const __m512i picks =
      _mm512_add_epi32(_mm512_mullo_epi32(sources, _mm512_set1_epi32(0x10001)), _mm512_set1_epi32(2 * LANES << 16));
  return _mm512_castsi512_ps(_mm512_permutex2var_epi16(_mm512_castps_si512(evens), picks, _mm512_castps_si512(odds)));
}

// Up to 2 · LANES bfloat16 with any stride, as they are; the others are zero.
FFN_INLINE vec vec_gather_pairs(const void *p, int64_t stride, int64_t count) {
  count = ffn_min(count, 2 * (int64_t)LANES);
  if (stride == 1 && count == 2 * (int64_t)LANES) return _mm512_loadu_ps(p);
  if (stride == 1) return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(first_halves(count), p));
  uint16_t dense[2 * LANES] = {0};
  for (int64_t i = 0; i < count; i++) memcpy(&dense[i], ffn_element(p, FFN_BFLOAT16, i * stride), sizeof *dense);
  return _mm512_loadu_ps(dense);
}
