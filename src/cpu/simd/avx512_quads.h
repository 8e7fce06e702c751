// The vocabulary of quads.h for AVX-512, with or without VNNI.
#pragma once

FFN_INLINE words quad_load(const uint8_t *const rows[QUADS], int64_t offset) {
  __m512i v = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(rows[0] + offset)));
  v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(rows[1] + offset)), 1);
  v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(rows[2] + offset)), 2);
  return (words)_mm512_inserti32x4(v, _mm_loadu_si128((const void *)(rows[3] + offset)), 3);
}

FFN_INLINE words pick_words(words first, words second, words which) {
  return (words)_mm512_permutex2var_epi32((__m512i)first, (__m512i)which, (__m512i)second);
}

FFN_INLINE words whole_load(const uint8_t *p) { return (words)_mm512_loadu_si512(p); }

// Words 2h and 2h + 1 of two rows, as quads [word][row].
FFN_INLINE words lanes_of_two_rows(const uint8_t *const rows[2], int first, int stride, uint32_t h) {
  const words lane = lane_numbers(), low = quad_numbers() % 2, high = quad_numbers() / 2, word = 2 * h + high;
  const words loaded[] = {whole_load(rows[0] + first), whole_load(rows[1] + first)};
  if (stride == 16) return pick_words(loaded[0], loaded[1], 16 * low + 4 * lane + word);

  // Lanes 0 and 2 are whole words of the load that begins with lane 0. Lanes 1 and 3 are whole words of one that ends
  // with lane 3, which is then at word 12.
  const int last = first + 3 * stride + 16 - (int)sizeof(words);
  const uint32_t apart = (uint32_t)stride / 2;          // words from a lane to the next but one
  const words wanted = 16 * high + apart * low + lane;  // as quads [row][lane / 2]
  const words even = pick_words(loaded[0], loaded[1], wanted);
  const words odd = pick_words(whole_load(rows[0] + last), whole_load(rows[1] + last), wanted + 12 - apart);
  return pick_words(even, odd, lane % 2 * 16 + 8 * low + lane / 2 * 4 + word);
}

// Loading quads and transposing them takes 20 operations, and this 8 or 12.
#define QUADS_GATHER_LANES
FFN_INLINE bool quad_gather_lanes(const uint8_t *const rows[QUADS], int first, int stride, words out[4]) {
  if (stride > 24 || stride % 2) return false;
  UNROLL
  for (uint32_t h = 0; h < 2; h++) {
    const __m512i upper = (__m512i)lanes_of_two_rows(rows, first, stride, h);
    const __m512i lower = (__m512i)lanes_of_two_rows(rows + 2, first, stride, h);
    out[2 * h] = (words)_mm512_shuffle_i32x4(upper, lower, 0x44);
    out[2 * h + 1] = (words)_mm512_shuffle_i32x4(upper, lower, 0xee);
  }
  return true;
}

FFN_INLINE words quad_broadcast(const void *p) { return (words)_mm512_broadcast_i32x4(_mm_loadu_si128(p)); }

FFN_INLINE void quad_store(void *p, words v, int q) {
  if (q == 0) _mm_storeu_si128(p, _mm512_castsi512_si128((__m512i)v));
  if (q == 1) _mm_storeu_si128(p, _mm512_extracti32x4_epi32((__m512i)v, 1));
  if (q == 2) _mm_storeu_si128(p, _mm512_extracti32x4_epi32((__m512i)v, 2));
  if (q == 3) _mm_storeu_si128(p, _mm512_extracti32x4_epi32((__m512i)v, 3));
}

FFN_INLINE words quad_shuffle(words v, words control) {
  return (words)_mm512_shuffle_epi8((__m512i)v, (__m512i)control);
}

FFN_INLINE words quad_small_indices(words v) { return v + every_byte(0x70); }

FFN_INLINE words quad_zip_bytes(words a, words b, bool high) {
  return (words)(high ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b) : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
}

FFN_INLINE words quad_zip(words a, words b, bool high) {
  return (words)(high ? _mm512_unpackhi_epi32((__m512i)a, (__m512i)b) : _mm512_unpacklo_epi32((__m512i)a, (__m512i)b));
}

FFN_INLINE words quad_zip_pairs(words a, words b, bool high) {
  return (words)(high ? _mm512_unpackhi_epi64((__m512i)a, (__m512i)b) : _mm512_unpacklo_epi64((__m512i)a, (__m512i)b));
}

FFN_INLINE vec quad_float16s(words v, bool high) {
  const __m512i sorted = _mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), (__m512i)v);
  return _mm512_cvtph_ps(high ? _mm512_extracti64x4_epi64(sorted, 1) : _mm512_castsi512_si256(sorted));
}

// The permutation ignores all but the lowest four bits.
FFN_INLINE void quad_look_up(const float table[16], words codes, vec out[4]) {
  UNROLL
  for (int b = 0; b < 4; b++) out[b] = _mm512_permutexvar_ps((__m512i)(codes >> 8 * b), _mm512_loadu_ps(table));
}

#ifdef __AVX512VNNI__
#define DOT_SIMD(name) name##_avx512_vnni
enum { DOT_TAKES_WIDE_CODES = true, DOT_TELLS_WIDE_CODES = false };

// From the intrinsic, GCC copies the sums before and after.
FFN_INLINE words dot_add(words sums, words codes, words x, bool wide) {
  (void)wide;
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
  return sums;
}

FFN_INLINE words dot(words codes, words x) { return dot_add((words){0}, codes, x, false); }
FFN_INLINE words dot_join(words a, words b) { return a + b; }
FFN_INLINE words dot_negate(words sums) { return -sums; }
FFN_INLINE words dot_total(words sums) { return sums; }

#else  // as for AVX2
#define DOT_SIMD(name) name##_avx512
enum { DOT_TAKES_WIDE_CODES = false, DOT_TELLS_WIDE_CODES = true };

FFN_INLINE words dot(words codes, words x) { return (words)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x); }

FFN_INLINE words dot_add(words sums, words codes, words x, bool wide) {
  (void)wide;
  __asm__("vpaddw %1, %0, %0" : "+v"(sums) : "v"(dot(codes, x)));
  return sums;
}

FFN_INLINE words dot_join(words a, words b) { return (words)_mm512_add_epi16((__m512i)a, (__m512i)b); }
FFN_INLINE words dot_negate(words sums) { return (words)_mm512_sub_epi16(_mm512_setzero_si512(), (__m512i)sums); }
FFN_INLINE words dot_total(words sums) { return (words)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
#endif
