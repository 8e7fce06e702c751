// Rounds finite values to a format's codes. Each encoder takes a run of whole packs that one scale covers.
#pragma once

#include <math.h>

#include "formats/numbers.h"

// To the nearest integer in the range, with ties to even. Next to the constant, floats are spaced by one.
FFN_INLINE int ffn_nearest(float value, float low, float high) {
  const float clamped = value < low ? low : value > high ? high : value;
  return (int)(clamped + 0x1.8p23F - 0x1.8p23F);
}

// Of a magnitude, to the nearest code of a float with so many bits of mantissa, whose least normal number is `normal`.
FFN_INLINE uint32_t ffn_narrow_magnitude(float magnitude, int mantissa_bits, float normal) {
  const int dropped = 23 - mantissa_bits;
  if (magnitude < normal) return (uint32_t)ffn_nearest(magnitude / normal * (float)(1 << mantissa_bits), 0, INFINITY);
  const uint32_t bits = ffn_bits_of_float(magnitude) - ffn_bits_of_float(normal) + (1U << 23);
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

FFN_INLINE uint32_t ffn_narrow_e4m3(float value) {
  const float magnitude = fabsf(value) < 448 ? fabsf(value) : 448;
  return ffn_bits_of_float(value) >> 31 << 7 | ffn_narrow_magnitude(magnitude, 3, 0x1p-6F);
}

// Counts the midpoints below the value, which takes no branch. A tie goes to the even code.
FFN_INLINE uint32_t ffn_narrow_e2m1(float value) {
  const float m = fabsf(value);
  const int code = (m > 0.25F) + (m >= 0.75F) + (m > 1.25F) + (m >= 1.75F) + (m > 2.5F) + (m >= 3.5F) + (m > 5);
  return ffn_bits_of_float(value) >> 31 << 3 | (uint32_t)code;
}

// ---- Formats whose scales lie elsewhere. They divide, since the reciprocal of a tiny scale is infinite. ----

FFN_INLINE void ffn_encode_int4(const float *restrict values, int count, float scale, uint8_t *restrict out) {
  for (int64_t i = 0; i < count / 2; i++) {
    const int low = ffn_nearest(values[2 * i] / scale, -8, 7), high = ffn_nearest(values[2 * i + 1] / scale, -8, 7);
    out[i] = (uint8_t)((low + 8) | (high + 8) << 4);
  }
}

FFN_INLINE void ffn_encode_int8(const float *restrict values, int count, float scale, uint8_t *restrict out) {
  for (int i = 0; i < count; i++) out[i] = (uint8_t)ffn_nearest(values[i] / scale, -127, 127);
}

FFN_INLINE void ffn_encode_fp8(const float *restrict values, int count, float scale, uint8_t *restrict out) {
  for (int i = 0; i < count; i++) out[i] = (uint8_t)ffn_narrow_e4m3(values[i] / scale);
}

FFN_INLINE void ffn_encode_mxfp4(const float *restrict values, int count, float scale, uint8_t *restrict out) {
  for (int64_t i = 0; i < count / 2; i++)
    out[i] = (uint8_t)(ffn_narrow_e2m1(values[2 * i] / scale) | ffn_narrow_e2m1(values[2 * i + 1] / scale) << 4);
}

// ---- GGUF's blocks, with the same bytes as its own quantiser gives. They choose their own scale. ----

// The first of the values that are farthest from zero.
FFN_INLINE float ffn_extreme_of_32(const float *values) {
  float extreme = values[0];
  for (int i = 1; i < 32; i++) extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
  return extreme;
}

// Returns what the block's values are to be multiplied by.
FFN_INLINE float ffn_write_block_scale(float scale, uint8_t *block) {
  const uint32_t half = ffn_bits_of_float(scale) >> 31 << 15 | ffn_narrow_magnitude(fabsf(scale), 10, 0x1p-14F);
  block[0] = (uint8_t)half;
  block[1] = (uint8_t)(half >> 8);
  return isinf(1 / scale) ? 0 : 1 / scale;
}

FFN_INLINE void ffn_encode_q4_0(const float *restrict values, int count, float unused, uint8_t *restrict out) {
  (void)unused;
  for (const float *end = values + count; values < end; values += 32, out += 18) {
    const float factor = ffn_write_block_scale(ffn_extreme_of_32(values) / -8, out);
    for (int i = 0; i < 16; i++) {
      const int low = (int)(values[i] * factor + 8.5F), high = (int)(values[16 + i] * factor + 8.5F);
      out[2 + i] = (uint8_t)((low < 15 ? low : 15) | (high < 15 ? high : 15) << 4);
    }
  }
}

FFN_INLINE void ffn_encode_q8_0(const float *restrict values, int count, float unused, uint8_t *restrict out) {
  (void)unused;
  for (const float *end = values + count; values < end; values += 32, out += 34) {
    const float factor = ffn_write_block_scale(fabsf(ffn_extreme_of_32(values)) / 127, out);
    // Ties go away from zero. A whole half would also carry the float just below one.
    for (int i = 0; i < 32; i++) out[2 + i] = (uint8_t)(int)(values[i] * factor + copysignf(0x1.fffffep-2F, values[i]));
  }
}
