// An unpacker for each format. It reads 128 columns of each quad's row, or the 256 of a larger block, from byte `at`
// on. src/formats has the layouts.
#pragma once

#include "cpu/kernels/quantized/unit.h"
#include "formats/gguf.h"

typedef const uint8_t *const *quad_rows;

FFN_INLINE words field_of_bytes(words v, int first_bit, int bits) {
  return v >> first_bit & every_byte((1U << bits) - 1);
}

// The same field, moved up to `to_bit`.
FFN_INLINE words raised_field(words v, int first_bit, int bits, int to_bit) {
  const words moved = first_bit > to_bit ? v >> (first_bit - to_bit) : v << (to_bit - first_bit);
  return moved & every_byte(((1U << bits) - 1) << to_bit);
}

// Gives lane j the 16 bytes at `at + j · stride`, as four words.
FFN_INLINE void load_lanes(quad_rows rows, int64_t at, int64_t stride, words out[4]) {
  UNROLL
  for (int j = 0; j < 4; j++) out[j] = quad_load(rows, at + j * stride);
  quad_transpose(out);
}

// Takes one half of each lane's columns, lane by lane.
FFN_INLINE void set_half(unit *out, int half, words lanes[4]) {
  quad_transpose(lanes);
  UNROLL
  for (int v = 0; v < 4; v++) out->codes[4 * half + v] = lanes[v];
}

// ---- Tables of 16 integers, with their centre added ----

FFN_INLINE words look_up_e2m1(words codes) {
  octets table = {0};
  UNROLL
  for (int i = 0; i < 4 * LANES; i++) table[i] = (uint8_t)(ffn_twice_e2m1(i % 16) + 12);
  return quad_shuffle((words)table, codes);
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

FFN_INLINE void unpack_neighbours(nibble_table table, bool high_first, quad_rows rows, int64_t at, unit *out) {
  words packed[4];
  load_lanes(rows, at, 16, packed);
  UNROLL
  for (int v = 0; v < 8; v++) out->codes[v] = nibbles_of(table, packed[v / 2], v % 2 != high_first);
}

FFN_INLINE void unpack_int4(quad_rows rows, int64_t at, unit *out) {
  unpack_neighbours(AS_THEY_ARE, false, rows, at, out);
}
FFN_INLINE void unpack_e2m1(quad_rows rows, int64_t at, unit *out) {
  unpack_neighbours(E2M1_TABLE, false, rows, at, out);
}
FFN_INLINE void unpack_nf4(quad_rows rows, int64_t at, unit *out) {
  unpack_neighbours(AS_THEY_ARE, true, rows, at, out);
}

FFN_INLINE void unpack_whole_bytes(uint32_t flip, quad_rows rows, int64_t at, int64_t stride, unit *out) {
  UNROLL
  for (int half = 0; half < 2; half++) {
    words bytes[4];
    load_lanes(rows, at + 16 * half, stride, bytes);
    UNROLL
    for (int v = 0; v < 4; v++) out->codes[4 * half + v] = bytes[v] ^ every_byte(flip);
  }
}

FFN_INLINE void unpack_bytes(quad_rows rows, int64_t at, unit *out) { unpack_whole_bytes(0, rows, at, 32, out); }
FFN_INLINE void unpack_int8(quad_rows rows, int64_t at, unit *out) { unpack_whole_bytes(128, rows, at, 32, out); }

// ---- GGUF's blocks of 32, one in each lane ----

// `head` gets each block's first words.
FFN_INLINE void unpack_small_blocks(nibble_table table, int64_t block_bytes, quad_rows rows, int64_t at, unit *out,
                                    words head[4]) {
  words packed[4];
  load_lanes(rows, at, block_bytes, head);
  load_lanes(rows, at + block_bytes - 16, block_bytes, packed);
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

FFN_INLINE void unpack_q4_0(quad_rows rows, int64_t at, unit *out) {
  words head[4];
  unpack_small_blocks(AS_THEY_ARE, 18, rows, at, out, head);
}

FFN_INLINE void unpack_q4_1(quad_rows rows, int64_t at, unit *out) {
  words head[4];
  unpack_small_blocks(AS_THEY_ARE, 20, rows, at, out, head);
  out->offset[0] = -quad_float16s_at(head[0], 2, 4);
}

FFN_INLINE void unpack_q5_0(quad_rows rows, int64_t at, unit *out) {
  words head[4];
  unpack_small_blocks(AS_THEY_ARE, 22, rows, at, out, head);
  add_fifth_bits(head[0] >> 16 | head[1] << 16, out);
}

FFN_INLINE void unpack_q5_1(quad_rows rows, int64_t at, unit *out) {
  words head[4];
  unpack_small_blocks(AS_THEY_ARE, 24, rows, at, out, head);
  add_fifth_bits(head[1], out);
  out->scale[1] = out->scale[0];
  out->offset[1] = out->offset[0] = -quad_float16s_at(head[0], 2, 4);
}

FFN_INLINE void unpack_q8_0(quad_rows rows, int64_t at, unit *out) {
  words head[4];
  load_lanes(rows, at, 34, head);
  unpack_whole_bytes(128, rows, at + 2, 34, out);
  out->scale[0] = quad_float16s_at(head[0], 0, 4);
}

FFN_INLINE void unpack_iq4_nl(quad_rows rows, int64_t at, unit *out) {
  words head[4];
  unpack_small_blocks(IQ4_TABLE, 18, rows, at, out, head);
}

FFN_INLINE void unpack_gguf_mxfp4(quad_rows rows, int64_t at, unit *out) {
  words head[4];
  unpack_small_blocks(E2M1_TABLE, 17, rows, at, out, head);
  out->scale[0] = half_of_e8m0(head[0] & 255);
}

// ---- GGUF's blocks of 256, which make two units ----

FFN_INLINE unit *unit_of_block(unit *first, int i) { return first + i * BAND_VECTORS; }

FFN_INLINE void unpack_q2_k(quad_rows rows, int64_t at, unit *first) {
  const words factors = quad_load(rows, at), tail = quad_load(rows, at + 68);
  const vec scale = quad_float16s_at(tail, 12, 0), minimum = quad_float16s_at(tail, 14, 0);
  UNROLL
  for (int i = 0; i < 4; i++) {
    unit *out = unit_of_block(first, i / 2);
    const int half = i % 2;
    const words packed = quad_load(rows, at + 16 + 16 * i), factor = quad_bytes(factors, i / 2 * 8 + half, 2);
    words lanes[4];
    UNROLL
    for (int j = 0; j < 4; j++) lanes[j] = field_of_bytes(packed, 2 * j, 2);
    set_half(out, half, lanes);
    out->scale[half] = scale * floats_of(factor & 15);
    out->offset[half] = minimum * floats_of(factor >> 4);
  }
}

FFN_INLINE void unpack_q3_k(quad_rows rows, int64_t at, unit *first) {
  const words tail = quad_load(rows, at + 94);
  const vec scale = quad_float16s_at(tail, 14, 0);
  UNROLL
  for (int i = 0; i < 4; i++) {
    unit *out = unit_of_block(first, i / 2);
    const int half = i % 2, shift = i / 2 * 4;
    const words low = quad_load(rows, at + 32 + 16 * i), high = quad_load(rows, at + 16 * half);
    words lanes[4];
    UNROLL
    for (int j = 0; j < 4; j++) lanes[j] = field_of_bytes(low, 2 * j, 2) | raised_field(high, shift + j, 1, 2);
    set_half(out, half, lanes);

    const words low_factor = quad_bytes(tail, 2 + half, 2) >> shift & 15;
    const words high_bytes = quad_shuffle(tail, quad_of(0, 2, 0, 2) + (uint32_t)(10 + half) + 0x80808000U);
    const words high_factor = high_bytes >> (quad_of(0, 0, 2, 2) + (uint32_t)shift) & 3;
    out->scale[half] = scale * floats_of((low_factor | high_factor << 4) - 32);
  }
}

// Q4_K, or with fifth bits Q5_K.
FFN_INLINE void unpack_k_nibbles(bool five_bits, quad_rows rows, int64_t at, unit *first) {
  const words head = quad_load(rows, at);
  const vec both = quad_float16s(head, false), scale = quad_spread(both, 0), minimum = quad_spread(both, 1);
  const words scales = quad_bytes(head, 4, 1), minimums = quad_bytes(head, 8, 1), later = quad_bytes(head, 12, 1);
  UNROLL
  for (int i = 0; i < 2; i++) {
    unit *out = unit_of_block(first, i);
    const int64_t nibbles = at + (five_bits ? 48 : 16) + 64 * i;
    UNROLL
    for (int half = 0; half < 2; half++) {
      const words packed[2] = {quad_load(rows, nibbles + 16 * half), quad_load(rows, nibbles + 32 + 16 * half)};
      const words fifths = five_bits ? quad_load(rows, at + 16 + 16 * half) : (words){0};
      words lanes[4];
      UNROLL
      for (int j = 0; j < 4; j++)
        lanes[j] = field_of_bytes(packed[j / 2], j % 2 * 4, 4) | raised_field(fifths, 4 * i + j, 1, 4);
      set_half(out, half, lanes);
    }
    out->scale[0] = scale * floats_of(i ? (scales >> 2 & 48) | (later & 15) : scales & 63);
    out->offset[0] = minimum * floats_of(i ? (minimums >> 2 & 48) | later >> 4 : minimums & 63);
    if (five_bits) out->scale[1] = out->scale[0];
    if (five_bits) out->offset[1] = out->offset[0];
  }
}

FFN_INLINE void unpack_q4_k(quad_rows rows, int64_t at, unit *first) { unpack_k_nibbles(false, rows, at, first); }
FFN_INLINE void unpack_q5_k(quad_rows rows, int64_t at, unit *first) { unpack_k_nibbles(true, rows, at, first); }

FFN_INLINE void unpack_q6_k(quad_rows rows, int64_t at, unit *first) {
  const words factors = quad_load(rows, at + 192);
  const vec scale = quad_float16s_at(quad_load(rows, at + 194), 14, 0) * vec_splat(0x1p-24F);  // for the top bytes
  UNROLL
  for (int i = 0; i < 4; i++) {
    unit *out = unit_of_block(first, i / 2);
    const int half = i % 2;
    const int64_t nibbles = at + i / 2 * 64 + 16 * half;
    const words low[2] = {quad_load(rows, nibbles), quad_load(rows, nibbles + 32)};
    const words high = quad_load(rows, at + 128 + 16 * i);
    words lanes[4];
    UNROLL
    for (int j = 0; j < 4; j++) lanes[j] = field_of_bytes(low[j % 2], j / 2 * 4, 4) | raised_field(high, 2 * j, 2, 4);
    set_half(out, half, lanes);
    out->scale[half] = scale * floats_of(quad_top_bytes(factors, i / 2 * 8 + half, 2));
  }
}

FFN_INLINE void unpack_iq4_xs(quad_rows rows, int64_t at, unit *first) {
  const words head = quad_load(rows, at);
  const vec scale = quad_float16s_at(head, 0, 0);
  UNROLL
  for (uint32_t i = 0; i < 2; i++) {
    unit *out = unit_of_block(first, (int)i);
    words packed[4];
    load_lanes(rows, at + 8 + 64 * (int64_t)i, 16, packed);
    UNROLL
    for (int v = 0; v < 8; v++) out->codes[v] = nibbles_of(IQ4_TABLE, packed[v % 4], v >= 4);

    const words group = lane_numbers() + 4 * i;
    const words low = (words)quad_spread((vec)head, 1) >> 4 * group & 15;
    const words high = (words)quad_spread((vec)head, 0) >> (2 * group + 16) & 3;
    out->scale[0] = scale * floats_of((low | high << 4) - 32);
  }
}
