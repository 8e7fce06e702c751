// The vocabulary of simd.h for AArch64's NEON.
#pragma once

#include <arm_neon.h>

#define SIMD(name) name##_neon
#define QUADS_HEADER "cpu/simd/neon_quads.h"
#define IN_EVERY_QUAD(...) __VA_ARGS__
typedef float32x4_t vec;
enum { LANES = 4, REGISTERS = 32 };

FFN_INLINE vec vec_splat(float value) { return vdupq_n_f32(value); }

FFN_INLINE vec vec_load(ffn_dtype dtype, const void *p) {
  if (dtype == FFN_FLOAT32) return vreinterpretq_f32_u8(vld1q_u8(p));
  const uint16x4_t halves = vreinterpret_u16_u8(vld1_u8(p));
  return dtype == FFN_FLOAT16 ? vcvt_f32_f16(vreinterpret_f16_u16(halves))
                              : vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
}

// bfloat16 is interleaved with zeros, which more of the pipelines can do than can shift.
enum { SPLITS_BFLOAT16_BY_PARITY = false };

FFN_INLINE vec vec_load_half(ffn_dtype dtype, const void *p, int half) {
  if (dtype != FFN_BFLOAT16) return vec_load(dtype, ffn_element(p, dtype, (int64_t)half * LANES));
  const uint16x8_t halves = vreinterpretq_u16_u8(vld1q_u8(p)), zeros = vdupq_n_u16(0);
  return vreinterpretq_f32_u16(half ? vzip2q_u16(zeros, halves) : vzip1q_u16(zeros, halves));
}

FFN_INLINE uint16x4_t narrow(ffn_dtype dtype, vec v) {
  if (dtype == FFN_FLOAT16) return vreinterpret_u16_f16(vcvt_f16_f32(v));
  const uint32x4_t bits = vbslq_u32(vceqq_f32(v, v), vreinterpretq_u32_f32(v), vdupq_n_u32(0x7fc00000));
  return vaddhn_u32(bits, vaddq_u32(vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1)), vdupq_n_u32(0x7fff)));
}

FFN_INLINE void vec_store(ffn_dtype dtype, void *p, vec v) {
  if (dtype == FFN_FLOAT32)
    vst1q_u8(p, vreinterpretq_u8_f32(v));
  else
    vst1_u8(p, vreinterpret_u8_u16(narrow(dtype, v)));
}

FFN_INLINE void vec_store_halves(ffn_dtype dtype, void *p, vec a, vec b, bool streaming) {
  (void)streaming;  // these cores notice a stream of stores by themselves
  vec_store(dtype, p, a);
  vec_store(dtype, ffn_element(p, dtype, LANES), b);
}

FFN_INLINE void finish_streaming(void) {}

FFN_INLINE vec vec_round(ffn_dtype dtype, vec v) {
  if (dtype == FFN_FLOAT32) return v;
  const uint16x4_t halves = narrow(dtype, v);
  return vec_load(dtype, &halves);
}

FFN_INLINE void vec_add_to(vec *sum, vec v) { __asm__("fadd %0.4s, %0.4s, %1.4s" : "+w"(*sum) : "w"(v)); }
FFN_INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
FFN_INLINE void vec_accumulate(vec *sum, vec a, vec b) { *sum = vec_fma(a, b, *sum); }
FFN_INLINE vec vec_min(vec limit, vec v) { return vminq_f32(limit, v); }
FFN_INLINE vec vec_max(vec limit, vec v) { return vmaxq_f32(limit, v); }
FFN_INLINE vec vec_max_as_integers(vec a, vec b) {
  return vreinterpretq_f32_s32(vmaxq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)));
}
FFN_INLINE vec vec_abs(vec v) { return vabsq_f32(v); }
FFN_INLINE vec vec_if_negative(vec v, vec a, vec b) { return vbslq_f32(vcltzq_f32(v), a, b); }
FFN_INLINE bool vec_all_above(vec v, vec limit) { return vminvq_u32(vcgtq_f32(v, limit)); }
FFN_INLINE vec vec_multiply_tiny(vec a, vec b) { return a * b; }
FFN_INLINE vec vec_shift_into_exponent(vec v) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v), 23));
}
FFN_INLINE vec vec_unzip(vec a, vec b, bool odd) { return odd ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b); }
FFN_INLINE vec vec_swap(vec v, int distance) { return distance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2); }
FFN_INLINE float vec_sum(vec v) { return vaddvq_f32(v); }

FFN_INLINE void vec_transpose(vec v[LANES]) {
  const float32x4x2_t even = vzipq_f32(v[0], v[2]), odd = vzipq_f32(v[1], v[3]);
  v[0] = vzip1q_f32(even.val[0], odd.val[0]);
  v[1] = vzip2q_f32(even.val[0], odd.val[0]);
  v[2] = vzip1q_f32(even.val[1], odd.val[1]);
  v[3] = vzip2q_f32(even.val[1], odd.val[1]);
}
