// The vocabulary of simd.h for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define SIMD(name) name##_avx2
#define QUADS_HEADER "cpu/simd/avx2_quads.h"
#define IN_EVERY_QUAD(...) __VA_ARGS__, __VA_ARGS__
typedef __m256 vec;
enum { LANES = 8, REGISTERS = 16 };

FFN_INLINE vec vec_splat(float value) { return _mm256_set1_ps(value); }

FFN_INLINE vec upper_halves(__m256i words) {
  return _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(-0x10000)));
}

FFN_INLINE vec vec_load(ffn_dtype dtype, const void *p) {
  if (dtype == FFN_FLOAT32) return _mm256_loadu_ps(p);
  const __m128i halves = _mm_loadu_si128(p);
  if (dtype == FFN_FLOAT16) return _mm256_cvtph_ps(halves);
  // A broadcast load and one shuffle within 128-bit lanes.
  const __m256i spread =
      _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), spread));
}

// bfloat16 splits into even and odd elements, which take one shift and one blend.
enum { SPLITS_BFLOAT16_BY_PARITY = true };

FFN_INLINE vec vec_load_half(ffn_dtype dtype, const void *p, int half) {
  if (dtype != FFN_BFLOAT16) return vec_load(dtype, ffn_element(p, dtype, (int64_t)half * LANES));
  if (half == 0) return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_loadu_si256(p), 16));
  // From intrinsics, compilers keep the zeros or the pairs in a register, and the dot kernel has none to spare.
  vec odd;
  __asm__("vpxor %0, %0, %0; vpblendw $0xaa, %1, %0, %0" : "=x"(odd) : "m"(*(const __m256i_u *)p));
  return odd;
}

// From the intrinsic, GCC overwrites a factor instead of the sum, and then shuffles and spills registers.
FFN_INLINE void vec_accumulate(vec *sum, vec a, vec b) {
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(*sum) : "x"(a), "x"(b));
}

// The upper half of each word is the nearest bfloat16. A NaN becomes all ones.
FFN_INLINE __m256i round_to_upper_halves(vec v) {
  const __m256i bits = _mm256_castps_si256(v);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
  return _mm256_or_si256(rounded, _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q)));
}

FFN_INLINE void vec_store(ffn_dtype dtype, void *p, vec v) {
  if (dtype == FFN_FLOAT32) {
    _mm256_storeu_ps(p, v);
  } else if (dtype == FFN_FLOAT16) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const __m256i words = _mm256_srli_epi32(round_to_upper_halves(v), 16);
    _mm_storeu_si128(p, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
}

#define HAS_MASKS
FFN_INLINE __m256i first_lanes(int64_t count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32((int32_t)count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// Masks cover pairs of 16-bit elements, so the last of an odd count is moved apart.
FFN_INLINE vec vec_load_masked(ffn_dtype dtype, const void *p, int64_t count) {
  if (dtype == FFN_FLOAT32) return _mm256_maskload_ps(p, first_lanes(count));
  __m128i halves = _mm_maskload_epi32(p, _mm256_castsi256_si128(first_lanes(count / 2)));
  if (count % 2) {
    int16_t last = 0;
    memcpy(&last, ffn_element(p, dtype, count - 1), sizeof last);
    const __m128i is_last = _mm_cmpeq_epi16(_mm_set1_epi16((int16_t)count), _mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8));
    halves = _mm_blendv_epi8(halves, _mm_set1_epi16(last), is_last);
  }
  return vec_load(dtype, &halves);
}

// In pieces of 4, 2 and 1 elements, since AMD's masked stores are slow.
FFN_INLINE void vec_store_masked(ffn_dtype dtype, void *p, vec v, int64_t count) {
  float dense[LANES];
  vec_store(dtype, dense, v);
  UNROLL
  for (int64_t piece = LANES / 2; piece > 0; piece /= 2) {
    const int64_t first = count & -2 * piece;  // the larger pieces, which are the higher bits of the count
    if (count & piece)
      memcpy(ffn_element(p, dtype, first), ffn_element(dense, dtype, first), (size_t)(piece * ffn_dtype_bytes(dtype)));
  }
}

FFN_INLINE void vec_store_halves(ffn_dtype dtype, void *p, vec a, vec b, bool streaming) {
  __m256i words[2] = {_mm256_castps_si256(a), _mm256_castps_si256(b)};
  if (dtype == FFN_FLOAT16)
    words[0] =
        _mm256_set_m128i(_mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT), _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  if (dtype == FFN_BFLOAT16)
    words[0] = _mm256_blend_epi16(_mm256_srli_epi32(round_to_upper_halves(a), 16), round_to_upper_halves(b), 0xaa);
  for (int i = 0; i < ffn_dtype_bytes(dtype) / 2; i++)
    streaming ? _mm256_stream_si256((__m256i *)p + i, words[i]) : _mm256_storeu_si256((__m256i_u *)p + i, words[i]);
}

FFN_INLINE void finish_streaming(void) { _mm_sfence(); }

FFN_INLINE vec vec_round(ffn_dtype dtype, vec v) {
  if (dtype == FFN_FLOAT32) return v;
  if (dtype == FFN_FLOAT16) return _mm256_cvtph_ps(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  return upper_halves(round_to_upper_halves(v));
}

FFN_INLINE void vec_add_to(vec *sum, vec v) { __asm__("vaddps %1, %0, %0" : "+x"(*sum) : "xm"(v)); }
FFN_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
FFN_INLINE vec vec_min(vec limit, vec v) { return _mm256_min_ps(limit, v); }
FFN_INLINE vec vec_max(vec limit, vec v) { return _mm256_max_ps(limit, v); }
FFN_INLINE vec vec_max_as_integers(vec a, vec b) {
  return _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
}
FFN_INLINE vec vec_abs(vec v) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0F), v); }
FFN_INLINE vec vec_if_negative(vec v, vec a, vec b) { return _mm256_blendv_ps(b, a, v); }
FFN_INLINE bool vec_all_above(vec v, vec limit) { return !_mm256_movemask_ps(_mm256_cmp_ps(v, limit, _CMP_NGT_UQ)); }

// The product is exact in doubles, and the conversions take subnormal numbers at full speed.
FFN_INLINE vec vec_multiply_tiny(vec a, vec b) {
  const __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(a)) * _mm256_cvtps_pd(_mm256_castps256_ps128(b));
  const __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(a, 1)) * _mm256_cvtps_pd(_mm256_extractf128_ps(b, 1));
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

FFN_INLINE vec vec_shift_into_exponent(vec v) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v), 23));
}

FFN_INLINE vec vec_unzip(vec a, vec b, bool odd) {
  const vec within_lanes = odd ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88);
  return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(within_lanes), 0xd8));
}

FFN_INLINE vec vec_swap(vec v, int distance) {
  return distance == 1   ? _mm256_permute_ps(v, 0xb1)
         : distance == 2 ? _mm256_permute_ps(v, 0x4e)
                         : _mm256_permute2f128_ps(v, v, 1);
}

FFN_INLINE float vec_sum(vec v) {
  const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return _mm_cvtss_f32(two + _mm_movehdup_ps(two));
}

FFN_INLINE void vec_transpose(vec v[LANES]) {
  vec quads[LANES];
  UNROLL
  for (int i = 0; i < LANES; i += 4) {
    const vec low01 = _mm256_unpacklo_ps(v[i], v[i + 1]), low23 = _mm256_unpacklo_ps(v[i + 2], v[i + 3]);
    const vec high01 = _mm256_unpackhi_ps(v[i], v[i + 1]), high23 = _mm256_unpackhi_ps(v[i + 2], v[i + 3]);
    quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
    quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}
