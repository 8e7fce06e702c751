// The vocabulary for quantised weights, which treats a vector as QUADS separate quads of four 32-bit lanes. Every
// instruction set shuffles cheaply within a quad, so one unpacker serves them all. Operators come from the compiler.
//
// The header that an instruction set names in QUADS_HEADER defines:
//   quad_load(rows, offset)           quad q from rows[q] + offset
//   quad_broadcast(p)                 the same 16 bytes in every quad
//   quad_store(p, v, q)               quad q alone
//   quad_shuffle(v, control)          each byte takes the one that `control` numbers, or zero for 0x80
//   quad_small_indices(v)             a control that takes bytes of v below 16 as they are, and up to 127 as 0x80
//   quad_zip(a, b, high)              a0 b0 a1 b1, or a2 b2 a3 b3
//   quad_zip_bytes(a, b, high)        likewise, for bytes
//   quad_zip_pairs(a, b, high)        a0 a1 b0 b1, or a2 a3 b2 b3
//   quad_float16s(v, high)            the first or the last four float16, widened
//   quad_look_up(table, codes, out)   out[b] = table[byte b of each lane], for 16 floats
// perhaps, with QUADS_GATHER_LANES:
//   quad_gather_lanes(...)            a faster quad_load_lanes, which is false for strides that it does not take
// and, where it can multiply bytes, DOT_SIMD(name) for external symbols, DOT_TAKES_WIDE_CODES,
// DOT_TELLS_WIDE_CODES if it treats them in any way apart, and:
//   dot_add(sums, codes, x, wide)     adds to each lane its four unsigned codes times its four signed inputs, less
//                                     perhaps a multiple of the inputs that depends only on `wide`
//   dot(codes, x)                     the same from zero, for narrow codes
//   dot_negate(sums), dot_join(a, b)
//   dot_total(sums)                   as int32. Unless it takes wide codes, half a lane's total must fit 16 bits.
#pragma once

#include "cpu/simd/simd.h"

enum { QUADS = LANES / 4 };

typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));
typedef int16_t signed_halves __attribute__((vector_size(4 * LANES)));
typedef uint8_t octets __attribute__((vector_size(4 * LANES)));

FFN_INLINE words quad_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d) { return (words){IN_EVERY_QUAD(a, b, c, d)}; }
FFN_INLINE words lane_numbers(void) { return quad_of(0, 1, 2, 3); }

FFN_INLINE words quad_numbers(void) {
  words v = {0};
  UNROLL
  for (uint32_t i = 0; i < LANES; i++) v[i] = i / 4;
  return v;
}

FFN_INLINE words every_byte(uint32_t byte) { return (words){0} + byte * 0x01010101U; }

#include QUADS_HEADER

FFN_INLINE vec floats_of(words integers) { return __builtin_convertvector((signed_words)integers, vec); }
FFN_INLINE words words_select(words mask, words a, words b) { return (mask & a) | (~mask & b); }

// Lane j takes byte first + j · step of its quad, as an unsigned number or as the top of a signed one.
FFN_INLINE words quad_bytes(words v, uint32_t first, uint32_t step) {
  return quad_shuffle(v, lane_numbers() * step + first + 0x80808000U);
}

FFN_INLINE words quad_top_bytes(words v, uint32_t first, uint32_t step) {
  return quad_shuffle(v, (lane_numbers() * step + first) << 24 | 0x00808080U);
}

// Lane j takes the float16 at byte first + j · step.
FFN_INLINE vec quad_float16s_at(words v, uint32_t first, uint32_t step) {
  const words pairs = lane_numbers() % 2 * 2 * step + first;
  return quad_float16s(quad_shuffle(v, (pairs * 0x0101U + 0x0100U) * 0x10001U + step * 0x01010000U), false);
}

// Lane j of every quad, four times over.
FFN_INLINE vec quad_spread(vec v, uint32_t j) { return (vec)quad_shuffle((words)v, every_byte(4 * j) + 0x03020100U); }

FFN_INLINE void quad_transpose(words v[4]) {
  const words low01 = quad_zip(v[0], v[1], false), low23 = quad_zip(v[2], v[3], false);
  const words high01 = quad_zip(v[0], v[1], true), high23 = quad_zip(v[2], v[3], true);
  v[0] = quad_zip_pairs(low01, low23, false);
  v[1] = quad_zip_pairs(low01, low23, true);
  v[2] = quad_zip_pairs(high01, high23, false);
  v[3] = quad_zip_pairs(high01, high23, true);
}

// Lane j of quad q gets the 16 bytes at rows[q] + first + j · stride, as four words. The stride is at least 16.
FFN_INLINE void quad_load_lanes(const uint8_t *const rows[QUADS], int first, int stride, words out[4]) {
#ifdef QUADS_GATHER_LANES
  if (quad_gather_lanes(rows, first, stride, out)) return;
#endif
  UNROLL
  for (int j = 0; j < 4; j++) out[j] = quad_load(rows, first + j * stride);
  quad_transpose(out);
}

// Lane j is the sum of the lanes of v[j].
FFN_INLINE vec quad_sums(const vec v[4]) {
  vec pairs[2];
  UNROLL
  for (int i = 0; i < 2; i++) {
    const words a = (words)v[2 * i], b = (words)v[2 * i + 1];
    pairs[i] = (vec)quad_zip(a, b, false) + (vec)quad_zip(a, b, true);
  }
  return (vec)quad_zip_pairs((words)pairs[0], (words)pairs[1], false) +
         (vec)quad_zip_pairs((words)pairs[0], (words)pairs[1], true);
}

// Turns E4M3 in the high byte of each half into the float16 that is 256 times smaller. Only a NaN carries into the top
// bit of the exponent.
FFN_INLINE words float16s_of_e4m3(words high_bytes) {
  const words fields = (words)((signed_halves)high_bytes >> 1) & 0xbf80bf80U;
  return fields | ((fields + 0x00800080U) & 0x40004000U);
}

// See ffn_half_of_e8m0. The second form is the larger just where the result is subnormal.
FFN_INLINE vec half_of_e8m0(words bytes) { return vec_max((vec)((bytes - 1) << 23), (vec)((bytes + 1) << 21)); }
