// GGUF's blocks. These give an element's whole value. Every product but the last is exact, so a fused multiply-add
// changes nothing.
#pragma once

#include "formats/numbers.h"

#define FFN_IQ4_VALUES \
  { -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113 }

// GGUF spreads fields over runs of `run` bytes: first the lowest bits of each byte of a run, then the next bits.
FFN_INLINE int ffn_spread_field(const uint8_t *p, int bits, int run, int index) {
  const int in_a_byte = 8 / bits, plane = index / run;
  return ffn_field(p + plane / in_a_byte * run + index % run, bits, plane % in_a_byte);
}

// ---- Blocks of 32: a scale, perhaps an offset, perhaps fifth bits, and then the codes ----

FFN_INLINE int ffn_nibble_of_32(const uint8_t *nibbles, int i) { return ffn_spread_field(nibbles, 4, 16, i); }

FFN_INLINE int ffn_five_bits_of_32(const uint8_t *p, int i) {
  return ffn_field(p, 1, i) << 4 | ffn_nibble_of_32(p + 4, i);
}

FFN_INLINE float ffn_iq4_value(int code) {
  static const int8_t values[16] = FFN_IQ4_VALUES;
  return values[code];
}

FFN_INLINE float ffn_decode_q4_0(const uint8_t *block, int i) {
  return ffn_read_float16(block) * (float)(ffn_nibble_of_32(block + 2, i) - 8);
}

FFN_INLINE float ffn_decode_q4_1(const uint8_t *block, int i) {
  return ffn_read_float16(block) * (float)ffn_nibble_of_32(block + 4, i) + ffn_read_float16(block + 2);
}

FFN_INLINE float ffn_decode_q5_0(const uint8_t *block, int i) {
  return ffn_read_float16(block) * (float)(ffn_five_bits_of_32(block + 2, i) - 16);
}

FFN_INLINE float ffn_decode_q5_1(const uint8_t *block, int i) {
  return ffn_read_float16(block) * (float)ffn_five_bits_of_32(block + 4, i) + ffn_read_float16(block + 2);
}

FFN_INLINE float ffn_decode_q8_0(const uint8_t *block, int i) {
  return ffn_read_float16(block) * (float)ffn_signed_byte(block[2 + i]);
}

FFN_INLINE float ffn_decode_iq4_nl(const uint8_t *block, int i) {
  return ffn_read_float16(block) * ffn_iq4_value(ffn_nibble_of_32(block + 2, i));
}

FFN_INLINE float ffn_decode_gguf_mxfp4(const uint8_t *block, int i) {
  return ffn_half_of_e8m0(block[0]) * (float)ffn_twice_e2m1(ffn_nibble_of_32(block + 1, i));
}

// ---- Blocks of 256, whose groups of 16 or 32 have small integer factors for the block's scale and minimum ----

// 16 bytes of factors, 64 of codes, the scale and the minimum.
FFN_INLINE float ffn_decode_q2_k(const uint8_t *block, int i) {
  const int factors = block[i / 16];
  const float scale = ffn_read_float16(block + 80) * (float)(factors & 15);
  return scale * (float)ffn_spread_field(block + 16, 2, 32, i) - ffn_read_float16(block + 82) * (float)(factors >> 4);
}

// 32 bytes of high bits, 64 of low bits, 8 and 4 of the factors' low and high bits, and the scale.
FFN_INLINE float ffn_decode_q3_k(const uint8_t *block, int i) {
  const int factor = ffn_spread_field(block + 96, 4, 8, i / 16) | ffn_spread_field(block + 104, 2, 4, i / 16) << 4;
  const int code = ffn_spread_field(block + 32, 2, 32, i) | ffn_spread_field(block, 1, 32, i) << 2;
  return ffn_read_float16(block + 108) * (float)(factor - 32) * (float)(code - 4);
}

// Q4_K and Q5_K begin with the scale, the minimum, and 12 bytes of factors with 6 bits. Those of the first four groups
// have a byte each, and lend its two spare bits to those of the last four.
FFN_INLINE float ffn_six_bit_factor(const uint8_t *block, int group, int of_minimum) {
  const int byte = block[4 + 4 * of_minimum + group % 4];
  return (float)(group < 4 ? byte & 63 : byte >> 6 << 4 | ffn_field(block + 8 + group, 4, of_minimum));
}

FFN_INLINE float ffn_scale_k_code(const uint8_t *block, int i, int code) {
  const float scale = ffn_read_float16(block) * ffn_six_bit_factor(block, i / 32, 0);
  return scale * (float)code - ffn_read_float16(block + 2) * ffn_six_bit_factor(block, i / 32, 1);
}

FFN_INLINE float ffn_decode_q4_k(const uint8_t *block, int i) {
  return ffn_scale_k_code(block, i, ffn_spread_field(block + 16, 4, 32, i));
}

FFN_INLINE float ffn_decode_q5_k(const uint8_t *block, int i) {
  const int code = ffn_spread_field(block + 48, 4, 32, i) | ffn_spread_field(block + 16, 1, 32, i) << 4;
  return ffn_scale_k_code(block, i, code);
}

// 128 bytes of low bits, 64 of high bits, 16 signed factors, and the scale.
FFN_INLINE float ffn_decode_q6_k(const uint8_t *block, int i) {
  const int code = ffn_spread_field(block, 4, 64, i) | ffn_spread_field(block + 128, 2, 32, i) << 4;
  return ffn_read_float16(block + 208) * (float)ffn_signed_byte(block[192 + i / 16]) * (float)(code - 32);
}

// The scale, 2 and 4 bytes of the factors' high and low bits, and 128 of codes.
FFN_INLINE float ffn_decode_iq4_xs(const uint8_t *block, int i) {
  const int factor = ffn_field(block + 4, 4, i / 32) | ffn_field(block + 2, 2, i / 32) << 4;
  return ffn_read_float16(block) * (float)(factor - 32) * ffn_iq4_value(ffn_spread_field(block + 8, 4, 16, i));
}
