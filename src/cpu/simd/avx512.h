// The vocabulary of simd.h for AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#define QUADS_HEADER "cpu/simd/avx512_quads.h"
#define IN_EVERY_QUAD(...) __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__
typedef __m512 vec;
enum { LANES = 16, REGISTERS = 32 };

#ifndef SIMD  // else avx512_bf16.h has replaced these two
#define SIMD(name) name##_avx512
// From the intrinsic, GCC overwrites a factor instead of the sum, and then shuffles and spills registers.
FFN_INLINE void vec_accumulate(vec *sum, vec a, vec b) {
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
}
#endif

FFN_INLINE vec vec_splat(float value) { return _mm512_set1_ps(value); }

FFN_INLINE vec upper_halves(__m512i words) {
  return _mm512_castsi512_ps(_mm512_and_si512(words, _mm512_set1_epi32(-0x10000)));
}
FFN_INLINE vec lower_halves_raised(__m512i words) { return _mm512_castsi512_ps(_mm512_slli_epi32(words, 16)); }

FFN_INLINE vec vec_load(ffn_dtype dtype, const void *p) {
  if (dtype == FFN_FLOAT32) return _mm512_loadu_ps(p);
  const __m256i halves = _mm256_loadu_si256(p);
  return dtype == FFN_FLOAT16 ? _mm512_cvtph_ps(halves) : lower_halves_raised(_mm512_cvtepu16_epi32(halves));
}

#define HAS_MASKS
FFN_INLINE __mmask16 first_lanes(int64_t count) { return (__mmask16)((1U << count) - 1); }

FFN_INLINE vec vec_load_masked(ffn_dtype dtype, const void *p, int64_t count) {
  if (dtype == FFN_FLOAT32) return _mm512_maskz_loadu_ps(first_lanes(count), p);
  const __m256i halves = _mm256_maskz_loadu_epi16(first_lanes(count), p);
  return vec_load(dtype, &halves);
}

// bfloat16 splits into even and odd elements, which take one shift and one mask.
enum { SPLITS_BFLOAT16_BY_PARITY = true };

FFN_INLINE vec vec_load_half(ffn_dtype dtype, const void *p, int half) {
  if (dtype != FFN_BFLOAT16) return vec_load(dtype, ffn_element(p, dtype, (int64_t)half * LANES));
  return half ? upper_halves(_mm512_loadu_si512(p)) : lower_halves_raised(_mm512_loadu_si512(p));
}

// The upper half of each word is the nearest bfloat16. The instruction for this would flush subnormals to zero.
FFN_INLINE __m512i round_to_upper_halves(vec v) {
  const __m512i bits = _mm512_castps_si512(v);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  return _mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc00000), _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q),
                               _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
}

FFN_INLINE __m256i narrow_float16(vec v) { return _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT); }

FFN_INLINE void vec_store(ffn_dtype dtype, void *p, vec v) {
  if (dtype == FFN_FLOAT32)
    _mm512_storeu_ps(p, v);
  else if (dtype == FFN_FLOAT16)
    _mm256_storeu_si256(p, narrow_float16(v));
  else
    _mm256_storeu_si256(p, _mm512_cvtepi32_epi16(_mm512_srli_epi32(round_to_upper_halves(v), 16)));
}

FFN_INLINE void vec_store_masked(ffn_dtype dtype, void *p, vec v, int64_t count) {
  if (dtype == FFN_FLOAT32) {
    _mm512_mask_storeu_ps(p, first_lanes(count), v);
  } else {
    __m256i halves;
    vec_store(dtype, &halves, v);
    _mm256_mask_storeu_epi16(p, first_lanes(count), halves);
  }
}

FFN_INLINE void vec_store_halves(ffn_dtype dtype, void *p, vec a, vec b, bool streaming) {
  __m512i words[2] = {_mm512_castps_si512(a), _mm512_castps_si512(b)};
  if (dtype == FFN_FLOAT16)
    words[0] = _mm512_inserti64x4(_mm512_castsi256_si512(narrow_float16(a)), narrow_float16(b), 1);
  if (dtype == FFN_BFLOAT16)
    words[0] =
        _mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_srli_epi32(round_to_upper_halves(a), 16), round_to_upper_halves(b));
  for (int i = 0; i < ffn_dtype_bytes(dtype) / 2; i++)
    streaming ? _mm512_stream_si512((__m512i *)p + i, words[i])
              : _mm512_storeu_si512((char *)p + i * sizeof a, words[i]);
}

FFN_INLINE void finish_streaming(void) { _mm_sfence(); }

FFN_INLINE vec vec_round(ffn_dtype dtype, vec v) {
  if (dtype == FFN_FLOAT32) return v;
  return dtype == FFN_FLOAT16 ? _mm512_cvtph_ps(narrow_float16(v)) : upper_halves(round_to_upper_halves(v));
}

FFN_INLINE void vec_add_to(vec *sum, vec v) { __asm__("vaddps %1, %0, %0" : "+v"(*sum) : "vm"(v)); }
FFN_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
FFN_INLINE vec vec_min(vec limit, vec v) { return _mm512_min_ps(limit, v); }
FFN_INLINE vec vec_max(vec limit, vec v) { return _mm512_max_ps(limit, v); }
FFN_INLINE vec vec_max_as_integers(vec a, vec b) {
  return _mm512_castsi512_ps(_mm512_max_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)));
}
FFN_INLINE vec vec_abs(vec v) { return _mm512_abs_ps(v); }

FFN_INLINE vec vec_if_negative(vec v, vec a, vec b) {
  return _mm512_mask_blend_ps(_mm512_movepi32_mask(_mm512_castps_si512(v)), b, a);
}

FFN_INLINE bool vec_all_above(vec v, vec limit) { return !_mm512_cmp_ps_mask(v, limit, _CMP_NGT_UQ); }

// The product is exact in doubles, and the conversions take subnormal numbers at full speed.
FFN_INLINE vec vec_multiply_tiny(vec a, vec b) {
  const __m512d low = _mm512_cvtps_pd(_mm512_castps512_ps256(a)) * _mm512_cvtps_pd(_mm512_castps512_ps256(b));
  const __m512d high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(a, 1)) * _mm512_cvtps_pd(_mm512_extractf32x8_ps(b, 1));
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}

FFN_INLINE vec vec_shift_into_exponent(vec v) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23));
}

FFN_INLINE vec vec_unzip(vec a, vec b, bool odd) {
  const __m512i even = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
  return _mm512_permutex2var_ps(a, _mm512_add_epi32(even, _mm512_set1_epi32(odd)), b);
}

FFN_INLINE vec vec_swap(vec v, int distance) {
  if (distance <= 2) return distance == 1 ? _mm512_permute_ps(v, 0xb1) : _mm512_permute_ps(v, 0x4e);
  return distance == 4 ? _mm512_shuffle_f32x4(v, v, 0xb1) : _mm512_shuffle_f32x4(v, v, 0x4e);
}

FFN_INLINE float vec_sum(vec v) { return _mm512_reduce_add_ps(v); }

// Transposes each 4 × 4 square within the 128-bit lanes, and then the squares.
FFN_INLINE void vec_transpose(vec v[LANES]) {
  vec quads[LANES];
  UNROLL
  for (int i = 0; i < LANES; i += 4) {
    const vec low01 = _mm512_unpacklo_ps(v[i], v[i + 1]), low23 = _mm512_unpacklo_ps(v[i + 2], v[i + 3]);
    const vec high01 = _mm512_unpackhi_ps(v[i], v[i + 1]), high23 = _mm512_unpackhi_ps(v[i + 2], v[i + 3]);
    quads[i] = _mm512_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm512_shuffle_ps(low01, low23, 0xee);
    quads[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm512_shuffle_ps(high01, high23, 0xee);
  }
  UNROLL
  for (int i = 0; i < 4; i++) {
    const vec even01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88),
              even23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
    const vec odd01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xdd),
              odd23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xdd);
    v[i] = _mm512_shuffle_f32x4(even01, even23, 0x88);
    v[i + 4] = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
    v[i + 8] = _mm512_shuffle_f32x4(even01, even23, 0xdd);
    v[i + 12] = _mm512_shuffle_f32x4(odd01, odd23, 0xdd);
  }
}
