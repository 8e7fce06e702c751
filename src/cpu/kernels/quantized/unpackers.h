// An unpacker for each format, which makes one unit. src/formats has the layouts.
#pragma once

#include "cpu/kernels/quantized/unit.h"
#include "formats/gguf.h"

// Where a unit lies in each quad's row. A block of 256 columns has two units, and `part` says which is meant.
typedef struct {
  const uint8_t *const *rows;
  int part;
  bool as_they_lie;  // lane j is to take word j of every 16 bytes, which spares a transposition
} source;

// A function that passes one on is FLAT. They cannot be always-inline, which fails through a pointer at some levels of
// optimisation.
typedef void unpacker(source from, unit *out);
#define FLAT static __attribute__((flatten))

FFN_INLINE words load(source from, int offset) { return quad_load(from.rows, offset); }

FFN_INLINE words field_of_bytes(words v, int first_bit, int bits) {
  return v >> first_bit & every_byte((1U << bits) - 1);
}

// The same field, moved up to `to_bit`.
FFN_INLINE words raised_field(words v, int first_bit, int bits, int to_bit) {
  const words moved = first_bit > to_bit ? v >> (first_bit - to_bit) : v << (to_bit - first_bit);
  return moved & every_byte(((1U << bits) - 1) << to_bit);
}

// Takes one half of each lane's columns, lane by lane.
FFN_INLINE void set_half(unit *out, int half, words lanes[4]) {
  quad_transpose(lanes);
  UNROLL
  for (int v = 0; v < 4; v++) out->codes[4 * half + v] = lanes[v];
}

// ---- Tables of 16 integers, with their centre added ----

FFN_INLINE words look_up_e2m1(words codes) {
  static const uint8_t values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};  // of ffn_twice_e2m1
  return quad_shuffle(quad_broadcast(values), codes);
}

FFN_INLINE words look_up_iq4(words codes) {
  static const int8_t values[16] = FFN_IQ4_VALUES;
  return quad_shuffle(quad_broadcast(values) ^ every_byte(128), codes);
}

typedef enum { AS_THEY_ARE, E2M1_TABLE, IQ4_TABLE } nibble_table;

FFN_INLINE words nibbles_of(nibble_table table, words v, bool high) {
  const words codes = field_of_bytes(v, high ? 4 : 0, 4);
  return table == E2M1_TABLE ? look_up_e2m1(codes) : table == IQ4_TABLE ? look_up_iq4(codes) : codes;
}

// ---- Formats whose scales lie elsewhere ----

FFN_INLINE void unpack_neighbours(nibble_table table, bool high_first, source from, unit *out) {
  words packed[4];
  if (from.as_they_lie) {
    UNROLL
    for (int j = 0; j < 4; j++) packed[j] = load(from, 16 * j);
  } else {
    quad_load_lanes(from.rows, 0, 16, packed);
  }
  UNROLL
  for (int v = 0; v < 8; v++) out->codes[v] = nibbles_of(table, packed[v / 2], v % 2 != high_first);
}

static inline void unpack_int4(source from, unit *out) { unpack_neighbours(AS_THEY_ARE, false, from, out); }
static inline void unpack_e2m1(source from, unit *out) { unpack_neighbours(E2M1_TABLE, false, from, out); }
static inline void unpack_nf4(source from, unit *out) { unpack_neighbours(AS_THEY_ARE, true, from, out); }

FFN_INLINE void unpack_whole_bytes(uint32_t flip, source from, int first, int stride, unit *out) {
  words bytes[8];
  UNROLL
  for (int v = 0; v < 8; v++) bytes[v] = load(from, first + v / 2 * stride + v % 2 * 16);
  UNROLL
  for (int v = 0; v < 8; v++) out->codes[v] = bytes[v] = (words)((octets)bytes[v] + (octets)every_byte(flip));
  if (from.as_they_lie) return;
  UNROLL
  for (int half = 0; half < 2; half++)
    set_half(out, half, (words[]){bytes[half], bytes[2 + half], bytes[4 + half], bytes[6 + half]});
}

static inline void unpack_bytes(source from, unit *out) { unpack_whole_bytes(0, from, 0, 32, out); }
static inline void unpack_int8(source from, unit *out) { unpack_whole_bytes(128, from, 0, 32, out); }

// ---- GGUF's blocks of 32, one in each lane ----

// `head` gets each block's first words.
FFN_INLINE void unpack_small_blocks(nibble_table table, int block_bytes, source from, unit *out, words head[4]) {
  words packed[4];
  quad_load_lanes(from.rows, 0, block_bytes, head);
  quad_load_lanes(from.rows, block_bytes - 16, block_bytes, packed);
  UNROLL
  for (int v = 0; v < 8; v++) out->codes[v] = nibbles_of(table, packed[v % 4], v >= 4);
  out->scale[0] = quad_float16s_at(head[0], 0, 4);
}

FFN_INLINE void add_fifth_bits(words bits, unit *out) {
  UNROLL
  for (uint32_t v = 0; v < 8; v++) {
    const words own_bit = (words){0} + (0x08040201U << v % 2 * 4);
    const words spread = quad_shuffle(bits, (lane_numbers() * 4 + v / 2) * 0x01010101U) & own_bit;
    out->codes[v] |= (words)((octets)spread == (octets)own_bit) & every_byte(16);
  }
}

static inline void unpack_q4_0(source from, unit *out) {
  words head[4];
  unpack_small_blocks(AS_THEY_ARE, 18, from, out, head);
}

static inline void unpack_q4_1(source from, unit *out) {
  words head[4];
  unpack_small_blocks(AS_THEY_ARE, 20, from, out, head);
  out->offset[0] = -quad_float16s_at(head[0], 2, 4);
}

static inline void unpack_q5_0(source from, unit *out) {
  words head[4];
  unpack_small_blocks(AS_THEY_ARE, 22, from, out, head);
  add_fifth_bits(head[0] >> 16 | head[1] << 16, out);
}

static inline void unpack_q5_1(source from, unit *out) {
  words head[4];
  unpack_small_blocks(AS_THEY_ARE, 24, from, out, head);
  add_fifth_bits(head[1], out);
  out->scale[1] = out->scale[0];
  out->offset[1] = out->offset[0] = -quad_float16s_at(head[0], 2, 4);
}

static inline void unpack_q8_0(source from, unit *out) {
  words head[4];
  quad_load_lanes(from.rows, 0, 34, head);
  unpack_whole_bytes(128, from, 2, 34, out);
  out->scale[0] = quad_float16s_at(head[0], 0, 4);
}

static inline void unpack_iq4_nl(source from, unit *out) {
  words head[4];
  unpack_small_blocks(IQ4_TABLE, 18, from, out, head);
}

static inline void unpack_gguf_mxfp4(source from, unit *out) {
  words head[4];
  unpack_small_blocks(E2M1_TABLE, 17, from, out, head);
  out->scale[0] = half_of_e8m0(head[0] & 255);
}

// ---- GGUF's blocks of 256 ----

static inline void unpack_q2_k(source from, unit *out) {
  const words factors = load(from, 0), tail = load(from, 68);
  UNROLL
  for (int half = 0; half < 2; half++) {
    const words packed = load(from, 16 + 32 * from.part + 16 * half);
    UNROLL
    for (uint32_t v = 0; v < 4; v++)
      out->codes[4 * half + v] = (words)quad_spread((vec)packed, v) >> 2 * lane_numbers() & every_byte(3);

    const words factor = quad_bytes(factors, 8 * from.part + half, 2);
    out->scale[half] = quad_float16s_at(tail, 12, 0) * floats_of(factor & 15);
    out->offset[half] = quad_float16s_at(tail, 14, 0) * floats_of(factor >> 4);
  }
}

static inline void unpack_q3_k(source from, unit *out) {
  const words tail = load(from, 94);
  UNROLL
  for (int half = 0; half < 2; half++) {
    const words low = load(from, 32 + 32 * from.part + 16 * half), high = load(from, 16 * half);
    words lanes[4];
    UNROLL
    for (int j = 0; j < 4; j++) lanes[j] = field_of_bytes(low, 2 * j, 2) | raised_field(high, 4 * from.part + j, 1, 2);
    set_half(out, half, lanes);

    const words low_factor = quad_bytes(tail, 2 + half, 2) >> 4 * from.part & 15;
    const words high_bytes = quad_shuffle(tail, quad_of(10, 12, 10, 12) + (uint32_t)half + 0x80808000U);
    const words high_factor = high_bytes >> 4 * from.part >> quad_of(0, 0, 2, 2) & 3;
    out->scale[half] = quad_float16s_at(tail, 14, 0) * floats_of((low_factor | high_factor << 4) - 32);
  }
}

// Q4_K, or with fifth bits Q5_K.
FFN_INLINE void unpack_k_nibbles(bool five_bits, source from, unit *out) {
  const words head = load(from, 0);
  const int nibbles = (five_bits ? 48 : 16) + 64 * from.part;
  UNROLL
  for (int half = 0; half < 2; half++) {
    const words packed[2] = {load(from, nibbles + 16 * half), load(from, nibbles + 32 + 16 * half)};
    words lanes[4];
    UNROLL
    for (int j = 0; j < 4; j++) {
      lanes[j] = field_of_bytes(packed[j / 2], j % 2 * 4, 4);
      if (five_bits) lanes[j] |= raised_field(load(from, 16 + 16 * half), 4 * from.part + j, 1, 4);
    }
    if (five_bits && !from.as_they_lie) quad_transpose(lanes);
    UNROLL
    for (int v = 0; v < 4; v++) {
      const words pair = quad_zip(packed[0], packed[1], v / 2);  // each feeds two lanes, with its low and high nibbles
      if (from.as_they_lie)
        out->codes[2 * v + half] = lanes[v];
      else
        out->codes[4 * half + v] = five_bits ? lanes[v] : field_of_bytes(quad_zip(pair, pair >> 4, v % 2), 0, 4);
    }
  }

  const vec both = quad_float16s(head, false);
  const words scales = quad_bytes(head, 4, 1), minimums = quad_bytes(head, 8, 1), later = quad_bytes(head, 12, 1);
  out->scale[0] = quad_spread(both, 0) * floats_of(from.part ? (scales >> 2 & 48) | (later & 15) : scales & 63);
  out->offset[0] = quad_spread(both, 1) * floats_of(from.part ? (minimums >> 2 & 48) | later >> 4 : minimums & 63);
}

static inline void unpack_q4_k(source from, unit *out) { unpack_k_nibbles(false, from, out); }

static inline void unpack_q5_k(source from, unit *out) {
  unpack_k_nibbles(true, from, out);
  out->scale[1] = out->scale[0];
  out->offset[1] = out->offset[0];
}

static inline void unpack_q6_k(source from, unit *out) {
  const words factors = load(from, 192);
  const vec scale = quad_float16s_at(load(from, 194), 14, 0) * vec_splat(0x1p-24F);  // for the top bytes
  UNROLL
  for (int half = 0; half < 2; half++) {
    const int nibbles = 64 * from.part + 16 * half;
    const words low[2] = {load(from, nibbles), load(from, nibbles + 32)};
    const words high = load(from, 128 + 32 * from.part + 16 * half);
    words lanes[4];
    UNROLL
    for (int j = 0; j < 4; j++) lanes[j] = field_of_bytes(low[j % 2], j / 2 * 4, 4) | raised_field(high, 2 * j, 2, 4);
    set_half(out, half, lanes);
    out->scale[half] = scale * floats_of(quad_top_bytes(factors, 8 * from.part + half, 2));
  }
}

static inline void unpack_iq4_xs(source from, unit *out) {
  const words head = load(from, 0);
  words packed[4];
  quad_load_lanes(from.rows, 8 + 64 * from.part, 16, packed);
  UNROLL
  for (int v = 0; v < 8; v++) out->codes[v] = nibbles_of(IQ4_TABLE, packed[v % 4], v >= 4);

  const words group = lane_numbers() + 4 * (uint32_t)from.part;
  const words low = (words)quad_spread((vec)head, 1) >> 4 * group & 15;
  const words high = (words)quad_spread((vec)head, 0) >> (2 * group + 16) & 3;
  out->scale[0] = quad_float16s_at(head, 0, 0) * floats_of((low | high << 4) - 32);
}
