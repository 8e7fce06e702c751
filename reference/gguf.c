#include "reference/gguf.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

static double half_at(const uint8_t *bytes) {
  uint16_t bits = 0;
  memcpy(&bits, bytes, sizeof bits);
  return read_element(FFN_FLOAT16, &bits, 0);
}

static int as_signed(uint8_t byte) { return byte < 128 ? byte : byte - 256; }

// Adds `count` fields of `width` bits to the codes, at bit `position`. A slice of bytes gives the lowest field of each
// byte, then the next field of each, and so on, before the next slice begins.
static void add_fields(int *codes, int count, int position, const uint8_t *bytes, int width, int slice) {
  for (const int *end = codes + count; codes < end; bytes += slice)
    for (int shift = 0; shift < 8; shift += width)
      for (int i = 0; i < slice; i++) *codes++ += (bytes[i] >> shift) % (1 << width) << position;
}

static void scale_group(int count, double scale, const int *q, int zero, double minimum, decoded *out) {
  for (int i = 0; i < count; i++) out[i] = scaled_code(scale, q[i], zero, minimum);
}

// Q4_0, Q4_1, Q5_0 and Q5_1: d, perhaps m, perhaps 32 fifth bits, and 32 nibbles.
static void decode_plain(const uint8_t *block, int bits, int has_m, decoded *out) {
  const uint8_t *rest = block + (has_m ? 4 : 2);
  const double d = half_at(block), m = has_m ? half_at(block + 2) : 0;
  int q[32] = {0};
  if (bits == 5) add_fields(q, 32, 4, rest, 1, 1);
  add_fields(q, 32, 0, bits == 5 ? rest + 4 : rest, 4, 16);
  scale_group(32, d, q, has_m ? 0 : 1 << (bits - 1), -m, out);
}

static void decode_q8_0(const uint8_t *block, decoded *out) {
  const double d = half_at(block);
  for (int i = 0; i < 32; i++) out[i] = scaled_code(d, as_signed(block[2 + i]), 0, 0);
}

static void decode_iq4_group(double scale, const uint8_t *nibbles, decoded *out) {
  int q[32] = {0};
  add_fields(q, 32, 0, nibbles, 4, 16);
  for (int i = 0; i < 32; i++) out[i] = scaled_code(scale, IQ4_LEVELS[q[i]], 0, 0);
}

static void decode_iq4_xs(const uint8_t *block, decoded *out) {
  int factors[8] = {0};
  add_fields(factors, 8, 4, block + 2, 2, 1);
  add_fields(factors, 8, 0, block + 4, 4, 1);
  for (int group = 0; group < 8; group++)
    decode_iq4_group(half_at(block) * (factors[group] - 32), block + 8 + 16 * group, out + 32 * group);
}

static void decode_mxfp4(const uint8_t *block, decoded *out) {
  const double scale = ldexp(1, block[0] - 127);
  int q[32] = {0};
  add_fields(q, 32, 0, block + 1, 4, 16);
  for (int i = 0; i < 32; i++) out[i] = scaled_code(scale, e2m1_value(q[i]), 0, 0);
}

static void decode_q2_k(const uint8_t *block, decoded *out) {
  const double d = half_at(block + 80), dmin = half_at(block + 82);
  int q[256] = {0};
  add_fields(q, 256, 0, block + 16, 2, 32);
  for (int g = 0; g < 16; g++)
    scale_group(16, d * (block[g] & 15), q + 16 * g, 0, dmin * (block[g] >> 4), out + 16 * g);
}

static void decode_q3_k(const uint8_t *block, decoded *out) {
  const double d = half_at(block + 108);
  int q[256] = {0}, factors[16] = {0};
  add_fields(q, 256, 2, block, 1, 32);
  add_fields(q, 256, 0, block + 32, 2, 32);
  add_fields(factors, 16, 0, block + 96, 4, 8);
  add_fields(factors, 16, 4, block + 104, 2, 4);
  for (int g = 0; g < 16; g++) scale_group(16, d * (factors[g] - 32), q + 16 * g, 4, 0, out + 16 * g);
}

static void decode_q4_k_or_q5_k(const uint8_t *block, int bits, decoded *out) {
  const double d = half_at(block), dmin = half_at(block + 2);
  int q[256] = {0}, factors[8], minima[8];
  for (int i = 0; i < 4; i++) {
    const int of_factor = block[4 + i], of_minimum = block[8 + i], shared = block[12 + i];
    factors[i] = of_factor % 64;
    minima[i] = of_minimum % 64;
    factors[4 + i] = of_factor / 64 * 16 + shared % 16;
    minima[4 + i] = of_minimum / 64 * 16 + shared / 16;
  }
  if (bits == 5) add_fields(q, 256, 4, block + 16, 1, 32);
  add_fields(q, 256, 0, block + (bits == 5 ? 48 : 16), 4, 32);
  for (int g = 0; g < 8; g++) scale_group(32, d * factors[g], q + 32 * g, 0, dmin * minima[g], out + 32 * g);
}

static void decode_q6_k(const uint8_t *block, decoded *out) {
  const double d = half_at(block + 208);
  int q[256] = {0};
  add_fields(q, 256, 0, block, 4, 64);
  add_fields(q, 256, 4, block + 128, 2, 32);
  for (int g = 0; g < 16; g++) scale_group(16, d * as_signed(block[192 + g]), q + 16 * g, 32, 0, out + 16 * g);
}

void reference_decode_gguf(ffn_dtype format, const uint8_t *block, decoded *out) {
  switch (format) {
    case FFN_Q4_0: decode_plain(block, 4, 0, out); break;
    case FFN_Q4_1: decode_plain(block, 4, 1, out); break;
    case FFN_Q5_0: decode_plain(block, 5, 0, out); break;
    case FFN_Q5_1: decode_plain(block, 5, 1, out); break;
    case FFN_Q8_0: decode_q8_0(block, out); break;
    case FFN_Q2_K: decode_q2_k(block, out); break;
    case FFN_Q3_K: decode_q3_k(block, out); break;
    case FFN_Q4_K: decode_q4_k_or_q5_k(block, 4, out); break;
    case FFN_Q5_K: decode_q4_k_or_q5_k(block, 5, out); break;
    case FFN_Q6_K: decode_q6_k(block, out); break;
    case FFN_IQ4_NL: decode_iq4_group(half_at(block), block + 2, out); break;
    case FFN_IQ4_XS: decode_iq4_xs(block, out); break;
    case FFN_GGUF_MXFP4: decode_mxfp4(block, out); break;
    default: abort();
  }
}
