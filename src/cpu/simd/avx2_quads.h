// The vocabulary of quads.h for AVX2.
#pragma once

FFN_INLINE words quad_broadcast(const void *p) { return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128(p)); }

// A blend, since on Zen an insertion takes one of the two pipes that shuffle.
FFN_INLINE words quad_load(const uint8_t *const rows[QUADS], int64_t offset) {
  const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)(rows[0] + offset)));
  return (words)_mm256_blend_epi32(low, (__m256i)quad_broadcast(rows[1] + offset), 0xf0);
}

FFN_INLINE void quad_store(void *p, words v, int q) {
  _mm_storeu_si128(p, q ? _mm256_extracti128_si256((__m256i)v, 1) : _mm256_castsi256_si128((__m256i)v));
}

FFN_INLINE words quad_shuffle(words v, words control) {
  return (words)_mm256_shuffle_epi8((__m256i)v, (__m256i)control);
}

FFN_INLINE words quad_small_indices(words v) { return v + every_byte(0x70); }

FFN_INLINE words quad_zip_bytes(words a, words b, bool high) {
  return (words)(high ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}

FFN_INLINE words quad_zip(words a, words b, bool high) {
  return (words)(high ? _mm256_unpackhi_epi32((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi32((__m256i)a, (__m256i)b));
}

FFN_INLINE words quad_zip_pairs(words a, words b, bool high) {
  return (words)(high ? _mm256_unpackhi_epi64((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi64((__m256i)a, (__m256i)b));
}

FFN_INLINE vec quad_float16s(words v, bool high) {
  const __m256i sorted = _mm256_permute4x64_epi64((__m256i)v, 0xd8);
  return _mm256_cvtph_ps(high ? _mm256_extracti128_si256(sorted, 1) : _mm256_castsi256_si128(sorted));
}

// A permutation reaches only 8 floats, so each of their four bytes is looked up apart.
FFN_INLINE void quad_look_up(const float table[16], words codes, vec out[4]) {
  const words sorted = quad_shuffle(codes, lane_numbers() * 0x01010101U + 0x0c080400U);
  __m256i planes[4];
  UNROLL
  for (int byte = 0; byte < 4; byte++) {
    octets plane = {0};
    UNROLL
    for (int i = 0; i < 32; i++) plane[i] = ((const uint8_t *)table)[i % 16 * 4 + byte];
    planes[byte] = (__m256i)quad_shuffle((words)plane, sorted);
  }
  const __m256i low[2] = {_mm256_unpacklo_epi8(planes[0], planes[1]), _mm256_unpackhi_epi8(planes[0], planes[1])};
  const __m256i high[2] = {_mm256_unpacklo_epi8(planes[2], planes[3]), _mm256_unpackhi_epi8(planes[2], planes[3])};
  UNROLL
  for (int i = 0; i < 2; i++) {
    out[2 * i] = (vec)_mm256_unpacklo_epi16(low[i], high[i]);
    out[2 * i + 1] = (vec)_mm256_unpackhi_epi16(low[i], high[i]);
  }
}

// Sums have 16 bits, and may wrap around on their way. The multiplication would saturate on wide codes.
#define DOT_SIMD(name) name##_avx2
enum { DOT_TAKES_WIDE_CODES = false, DOT_TELLS_WIDE_CODES = true };

FFN_INLINE words dot(words codes, words x) { return (words)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x); }

// From the intrinsics, GCC adds the products up as a tree, and spills its branches.
FFN_INLINE words dot_add(words sums, words codes, words x, bool wide) {
  (void)wide;
  __asm__("vpaddw %1, %0, %0" : "+x"(sums) : "x"(dot(codes, x)));
  return sums;
}

FFN_INLINE words dot_join(words a, words b) { return (words)_mm256_add_epi16((__m256i)a, (__m256i)b); }
FFN_INLINE words dot_negate(words sums) { return (words)_mm256_sub_epi16(_mm256_setzero_si256(), (__m256i)sums); }
FFN_INLINE words dot_total(words sums) { return (words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
