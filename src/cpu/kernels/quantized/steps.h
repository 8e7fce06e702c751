// The loop that takes a band through its format's unpacker.
#pragma once

#include "cpu/kernels/quantized/unpackers.h"

enum { MOST_UNIT_BYTES = 3 * CACHE_LINE };  // of one row, in a format whose rows can end within a unit

// Copies `bytes` of each of a band's rows, from `at` on, fills up with zeros, and points the rows to their copies.
void SIMD(ffn_cpu_pad_rows)(const uint8_t *rows[LANES], int64_t at, int64_t bytes, uint8_t *padded);

// The file that includes this one defines it, and is given each unit's source in turn. `index` counts along a row.
FFN_INLINE void visit_unit(void *state, unpacker *unpack, source from, int64_t index, int vector);

// Whether a row's last unit may run on into the next row. Whatever codes lie there are finite, and meet zeros of x.
FFN_INLINE bool may_read_on(ffn_format format, const band *b, int64_t unit_bytes) {
  const ffn_format_row row = ffn_row_of(format);
  if (row.scaling < FFN_WITH_SCALES || ffn_unpacking_of_format(format).codes == FFN_E4M3_CODES) return false;
  const int64_t row_bytes = ffn_ceil_div(b->corner.column + b->columns, row.pack.columns) * row.pack.bytes;
  return b->weight->row_stride == row_bytes && (b->n - 1 - b->last_row) * row_bytes >= unit_bytes;
}

FFN_INLINE void prefetch_rows(bool to_l1, const uint8_t *const rows[QUADS], int64_t ahead, int64_t bytes) {
  UNROLL
  for (int q = 0; q < QUADS; q++) {
    UNROLL
    for (int64_t line = 0; line < bytes; line += CACHE_LINE) prefetch_stream(to_l1, rows[q] + ahead + line);
  }
}

FFN_INLINE void prefetch_sweep(const uint8_t *first, int64_t bytes) {
  UNROLL
  for (int64_t line = 0; line < bytes; line += CACHE_LINE) prefetch_to_l1(first + line);
}

// A step is a unit, or a block that has two. All rows take each step in turn, so that memory serves them together.
// A band that `sweeps` is described in sweep.h. The first three arguments are constants.
FFN_INLINE void visit_units(ffn_format format, unpacker *unpack, bool sweeps, const band *b, void *state) {
  const ffn_pack pack = ffn_row_of(format).pack;
  const int parts = pack.columns > UNIT ? 2 : 1, vectors = sweeps ? 1 : b->vectors;
  const int64_t step_bytes = (int64_t)parts * UNIT / pack.columns * pack.bytes;
  const int64_t units = ffn_ceil_div(b->columns, UNIT), whole_units = b->columns / UNIT;

  const ffn_weight_view *weight = b->weight;
  const uint8_t *expert = (const uint8_t *)weight->data + b->corner.expert * weight->expert_stride;
  const uint8_t *corner = expert + b->corner.column / pack.columns * pack.bytes, *rows[LANES];
  UNROLL
  for (int i = 0; i < LANES; i++) rows[i] = corner + b->stored_rows[i] * weight->row_stride;
  const int64_t ahead = b->streams ? AHEAD_BYTES : b->rows_to_next * weight->row_step * weight->row_stride;
  const bool to_l1 = b->streams && b->streams_to_l1;
  const uint8_t *next_band = rows[0] + QUADS * weight->row_stride + SWEEP_AHEAD_BYTES;

  for (int64_t index = 0, at = 0; index < units; index += parts, at += step_bytes) {
    if (parts == 1 && index == whole_units && !may_read_on(format, b, step_bytes)) {
      SIMD(ffn_cpu_pad_rows)(rows, at, ffn_ceil_div(b->columns % UNIT, pack.columns) * pack.bytes, b->padded);
      at = 0;
    }
#pragma GCC unroll 1
    for (int vector = 0; vector < vectors; vector++) {
      const uint8_t *own[QUADS];
      UNROLL
      for (int q = 0; q < QUADS; q++) own[q] = rows[vector * QUADS + q] + at;
      if (sweeps)
        prefetch_sweep(next_band + QUADS * at, QUADS * step_bytes);
      else
        prefetch_rows(to_l1, own, ahead, step_bytes);
      UNROLL
      for (int part = 0; part < parts; part++)
        visit_unit(state, unpack, (source){own, part, false}, index + part, vector);
    }
  }
}
