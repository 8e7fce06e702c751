// The one form that every format is unpacked to, in the first-level cache, and that the main loops read.
//
// A unit is 128 columns of QUADS rows, one row in each quad. Lane j of a quad has columns 32j to 32j + 31, and so one
// scale, or one for each half. Sums therefore stay in their lanes until they have been scaled, and x is arranged to
// suit. Only for a lone token may the lanes take their columns in turns instead.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/quads.h"
#include "cpu/unpackers.h"
#include "formats/floats.h"

enum {
  UNIT = FFN_CPU_UNIT,
  BAND_VECTORS = 4,                       // of rows, at most, so that a band has LANES rows
  AHEAD_BYTES = LANES == 16 ? 384 : 256,  // that a stream of rows is prefetched by
  SCALES_AHEAD_BYTES = 2 * CACHE_LINE,
  SWEEP_AHEAD_BYTES = 2048,  // beyond a band
};

// The second of each pair is for the last 16 columns of a lane, and is written only if the weight is fine.
typedef struct {
  words codes[8];  // byte b of codes[v] is a lane's column 4v + b, unless the format alternates
  vec scale[2];
  vec offset[2];  // the minimum, or the zero point less the centre
  words zero[2];  // as a code, in every byte
} unit;

_Static_assert(sizeof(unit) * BAND_VECTORS <= FFN_CPU_UNIT_BYTES, "a band fits");

// Some rows and columns of a weight. Quad q of vector r has its row number q · vectors + r.
typedef struct {
  const ffn_weight_view *weight;
  ffn_unpacking unpacking;
  int64_t n;         // of the whole weight
  ffn_place corner;  // its column is a multiple of 256
  int64_t last_row, columns;
  int64_t rows_to_next;  // from these to the next band's, for prefetching
  bool streams;          // each row goes on where it ends, so that prefetches need reach only a little way
  bool streams_to_l1;
  int vectors;
  int64_t stored_rows[LANES];  // [vector][quad]
  unit *units;                 // [unit][BAND_VECTORS]
  uint8_t *padded;             // room for a copy of each row's last unit
} band;

// Its place and size are still to be set.
FFN_INLINE void begin_band(band *b, const ffn_cpu_block *block) {
  b->weight = block->weight;
  b->unpacking = ffn_unpacking_of(block->weight);
  b->n = block->n;
  b->streams_to_l1 = block->streams_to_l1;
  b->corner.expert = block->expert;
  b->padded = block->units;
  b->units = (unit *)(b->padded + FFN_CPU_UNIT_BYTES);
}

// Takes rows that are `spacing` apart. Those that would lie beyond the area repeat its last.
FFN_INLINE void move_band(band *b, const ffn_cpu_block *block, ffn_cpu_area area, int vectors, int64_t spacing) {
  b->corner.row = block->first_row + area.row;
  b->corner.column = area.column;
  b->last_row = b->corner.row + ffn_min((vectors * QUADS - 1) * spacing, area.rows - 1);
  b->columns = area.columns;
  b->vectors = vectors;
  const int64_t first = ffn_stored_row(b->weight, b->corner.row), last = ffn_stored_row(b->weight, b->last_row);
  const int64_t step = spacing * b->weight->row_step;
  UNROLL
  for (int i = 0; i < LANES; i++) b->stored_rows[i] = ffn_min(first + (i % QUADS * vectors + i / QUADS) * step, last);
}

// Fills b->units.
void SIMD(ffn_cpu_unpack)(const band *b);

// The part of that for scales and zero points that lie in arrays of their own.
void SIMD(ffn_cpu_unpack_scales)(const band *b);

// Which of a lane's 32 columns is byte b of codes[v].
FFN_INLINE int column_in_lane(bool alternates, int v, int b) {
  return alternates ? v / 2 * 8 + 2 * b + v % 2 : 4 * v + b;
}

// Builds the two bytes of a bfloat16. NaN and the subnormal numbers, whose magnitudes come first once 1 has been added,
// are mended from tables.
FFN_INLINE void widen_e4m3(words codes, vec out[4]) {
  static const uint8_t high_bytes[16] = {60, 61, 62, 63, 64, 65, 66, 67, 188, 189, 190, 191, 192, 193, 194, 195};
  static const uint8_t high_flips[16] = {60, 60, 7, 7, 7};
  static const uint8_t low_flips[16] = {0, 0, 0x10, 0xa0, 0xf0, 0x40, 0x70, 0x20, 0x10};
  const words sorted = quad_shuffle(codes, quad_of(0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a));
  const words special = quad_small_indices((words)((octets)sorted + 1) & every_byte(0x7f));
  const words high = quad_shuffle(quad_broadcast(high_bytes), sorted >> 4 & every_byte(15));
  const words mended_high = high ^ quad_shuffle(quad_broadcast(high_flips), special);
  const words mended_low = (sorted << 4 & every_byte(0xf0)) ^ quad_shuffle(quad_broadcast(low_flips), special);
  UNROLL
  for (int i = 0; i < 2; i++) {
    const words pairs = quad_zip_bytes(mended_low, mended_high, i);
    out[2 * i] = (vec)(pairs << 16);
    out[2 * i + 1] = (vec)(pairs & 0xffff0000U);
  }
}

// out[b] is what byte b of each lane stands for, before any centre or scale.
FFN_INLINE void widen_codes(ffn_codes kind, words codes, vec out[4]) {
  static const float nf4[16] = FFN_NF4_VALUES;
  if (kind == FFN_NF4_CODES) {
    quad_look_up(nf4, codes, out);
  } else if (kind == FFN_E4M3_CODES) {
    widen_e4m3(codes, out);
  } else {
    UNROLL
    for (uint32_t b = 0; b < 4; b++) out[b] = floats_of(quad_bytes(codes, b, 4));
  }
}
