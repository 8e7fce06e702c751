// The vocabulary of quads.h for NEON, whose vector is one quad.
#pragma once

FFN_INLINE words quad_broadcast(const void *p) { return (words)vld1q_u8(p); }
FFN_INLINE words quad_load(const uint8_t *const rows[QUADS], int64_t offset) {
  return quad_broadcast(rows[0] + offset);
}

FFN_INLINE void quad_store(void *p, words v, int q) {
  (void)q;
  vst1q_u8(p, (uint8x16_t)v);
}

FFN_INLINE words quad_shuffle(words v, words control) { return (words)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)control); }

FFN_INLINE words quad_small_indices(words v) { return v; }

FFN_INLINE words quad_zip_bytes(words a, words b, bool high) {
  return (words)(high ? vzip2q_u8((uint8x16_t)a, (uint8x16_t)b) : vzip1q_u8((uint8x16_t)a, (uint8x16_t)b));
}

FFN_INLINE words quad_zip(words a, words b, bool high) {
  return (words)(high ? vzip2q_u32((uint32x4_t)a, (uint32x4_t)b) : vzip1q_u32((uint32x4_t)a, (uint32x4_t)b));
}

FFN_INLINE words quad_zip_pairs(words a, words b, bool high) {
  return (words)(high ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b) : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}

FFN_INLINE vec quad_float16s(words v, bool high) {
  return high ? vcvt_high_f32_f16((float16x8_t)v) : vcvt_f32_f16(vget_low_f16((float16x8_t)v));
}

FFN_INLINE void quad_look_up(const float table[16], words codes, vec out[4]) {
  const uint8_t *bytes = (const uint8_t *)table;
  const uint8x16x4_t whole = {{vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
  UNROLL
  for (uint32_t b = 0; b < 4; b++) {
    const words places = quad_shuffle(codes << 2, (lane_numbers() * 4 + b) * 0x01010101U) + 0x03020100U;
    out[b] = (vec)vqtbl4q_u8(whole, (uint8x16_t)places);
  }
}

#ifdef __ARM_FEATURE_DOTPROD
#define DOT_SIMD(name) name##_neon_dot
enum { DOT_TAKES_WIDE_CODES = true, DOT_TELLS_WIDE_CODES = true };

// Both factors are signed here, so wide codes lose 128.
FFN_INLINE words dot_add(words sums, words codes, words x, bool wide) {
  return (words)vdotq_s32((int32x4_t)sums, (int8x16_t)(wide ? codes ^ every_byte(128) : codes), (int8x16_t)x);
}

FFN_INLINE words dot(words codes, words x) { return dot_add((words){0}, codes, x, false); }
FFN_INLINE words dot_join(words a, words b) { return a + b; }
FFN_INLINE words dot_negate(words sums) { return -sums; }
FFN_INLINE words dot_total(words sums) { return sums; }
#endif
