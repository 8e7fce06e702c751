// Small floating-point types, read in plain C for either device.
#pragma once

#include "common.h"

FFN_INLINE float ffn_float_of_bits(uint32_t bits) {
  float value = 0;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

FFN_INLINE uint32_t ffn_bits_of_float(float value) {
  uint32_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

// Byte by byte, since a pack may lie at any address.
FFN_INLINE uint32_t ffn_read_16(const uint8_t *p) { return p[0] | (uint32_t)p[1] << 8; }
FFN_INLINE uint32_t ffn_read_32(const uint8_t *p) { return ffn_read_16(p) | ffn_read_16(p + 2) << 16; }

// Field number `index` of an array of fields that are `bits` wide, the earlier in the lower bits.
FFN_INLINE int ffn_field(const uint8_t *p, int bits, int index) {
  return p[index * bits / 8] >> index * bits % 8 & ((1 << bits) - 1);
}

FFN_INLINE int ffn_signed_byte(int byte) { return (byte ^ 128) - 128; }

FFN_INLINE float ffn_widen_float16(uint32_t half) {
  const uint32_t sign = (half & 0x8000) << 16, magnitude = (half & 0x7fff) << 13;
  if (magnitude >= 0x0f800000) return ffn_float_of_bits(sign | magnitude | 0x7f800000);
  if (magnitude >= 0x00800000) return ffn_float_of_bits(sign | (magnitude + (112 << 23)));
  return ffn_float_of_bits(sign | ffn_bits_of_float((float)(half & 0x3ff) * 0x1p-24F));
}

FFN_INLINE float ffn_read_float16(const uint8_t *p) { return ffn_widen_float16(ffn_read_16(p)); }

// E4M3 has the fields of a float16 that is 256 times smaller, but no infinity and only one NaN.
FFN_INLINE float ffn_widen_e4m3(uint32_t byte) {
  if ((byte & 0x7f) == 0x7f) return ffn_float_of_bits(0x7fc00000);
  return ffn_widen_float16((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 256;
}

// E2M1 is taken twice and its E8M0 scale by half. That makes the first an integer, and keeps the second finite.
FFN_INLINE int ffn_twice_e2m1(int code) {
  const int magnitude = (int)(0xc8643210U >> 4 * (code & 7) & 15);
  return code & 8 ? -magnitude : magnitude;
}

FFN_INLINE float ffn_half_of_e8m0(uint32_t byte) {
  return ffn_float_of_bits(byte < 2 ? 0x00200000U << byte : (byte - 1) << 23);
}
