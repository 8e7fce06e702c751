// Arranges bfloat16 matrices as AMX tiles: 16 lines of 16 pairs, in one kilobyte.
#pragma once

#include <stdlib.h>

#include "cpu/kernels/operand.h"

enum {
  SIDE = 16,
  STEP = 2 * SIDE,  // inputs in a tile
  LINE_BYTES = 64,
  TILE_FLOATS = SIDE * SIDE,
  HEIGHT = 2 * SIDE,  // rows whose dense column fills a cache line
};

// One column of a transposed matrix, as the low halves of 16 words.
FFN_INLINE __m512i load_column(ffn_operand from, int64_t column, int64_t rows, int64_t columns) {
  if (column >= columns) return _mm512_setzero_si512();
  const vec raised = vec_gather(FFN_BFLOAT16, operand_at(FFN_BFLOAT16, from, 0, column).data, from.row_stride, rows);
  return _mm512_srli_epi32(_mm512_castps_si512(raised), 16);
}

FFN_INLINE vec load_row(ffn_operand from, int64_t row, int64_t rows, int64_t columns) {
  if (row >= rows) return vec_zero();
  const void *source = operand_at(FFN_BFLOAT16, from, row, 0).data;
  if (from.column_stride == 1)
    return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(columns >= STEP ? ~0U : (1U << columns) - 1, source));
  float dense[SIDE] = {0};
  gather_elements(FFN_BFLOAT16, dense, source, from.column_stride, ffn_min(columns, STEP));
  return vec_load_floats(dense);
}

// Copies up to 16 rows by 32 columns into a tile, as [row][pair] or as [pair][row], and pads it with zeros.
FFN_INLINE void copy_tile(ffn_operand from, int64_t rows, int64_t columns, bool pairs_first, float *tile) {
  const bool reads_columns = llabs(from.column_stride) > llabs(from.row_stride);
  vec lines[SIDE];
  if (reads_columns) {
    UNROLL
    for (int64_t i = 0; i < SIDE; i++) {
      const __m512i odd = _mm512_slli_epi32(load_column(from, 2 * i + 1, rows, columns), 16);
      lines[i] = _mm512_castsi512_ps(_mm512_or_si512(load_column(from, 2 * i, rows, columns), odd));
    }
  } else {
    UNROLL
    for (int64_t i = 0; i < SIDE; i++) lines[i] = load_row(from, i, rows, columns);
  }
  if (reads_columns != pairs_first) vec_transpose(lines);
  UNROLL
  for (int64_t i = 0; i < SIDE; i++) vec_store_floats(tile + i * SIDE, lines[i]);
}

// Copies a matrix into tiles, `steps` of them for each 16 rows.
static void copy_tiles(ffn_operand from, int64_t rows, int64_t columns, bool pairs_first, float *tiles, int64_t steps) {
  const int64_t across = ffn_ceil_div(columns, STEP), down = ffn_ceil_div(rows, SIDE);
  const bool along_rows = from.column_stride == 1;  // follow the source's order in memory
  for (int64_t outer = 0; outer < (along_rows ? down : across); outer++)
    for (int64_t inner = 0; inner < (along_rows ? across : down); inner++) {
      const int64_t row = (along_rows ? outer : inner) * SIDE, column = (along_rows ? inner : outer) * STEP;
      const ffn_operand corner = operand_at(FFN_BFLOAT16, from, row, column);
      float *tile = tiles + (row / SIDE * steps + column / STEP) * TILE_FLOATS;
      const bool whole = row + SIDE <= rows && column + STEP <= columns;
      if (whole && from.column_stride == 1)
        copy_tile((ffn_operand){corner.data, from.row_stride, 1}, SIDE, STEP, pairs_first, tile);
      else if (whole && from.row_stride == 1)
        copy_tile((ffn_operand){corner.data, 1, from.column_stride}, SIDE, STEP, pairs_first, tile);
      else
        copy_tile(corner, rows - row, columns - column, pairs_first, tile);
    }
}

// copy_tiles for whole pairs of tiles whose columns are dense, in the order of the source.
static void interleave_columns(ffn_operand from, int64_t rows, int64_t columns, float *tiles, int64_t steps) {
  enum { AHEAD = 16 };  // columns; many more, a power of two apart, would evict each other before their use
  const __m512i low = _mm512_set_epi64(11, 10, 3, 2, 9, 8, 1, 0), high = _mm512_set_epi64(15, 14, 7, 6, 13, 12, 5, 4);
  for (int64_t column = 0; column < columns; column += 2)
    for (int64_t row = 0; row < rows; row += HEIGHT) {
      const uint16_t *source = (const uint16_t *)from.data + column * from.column_stride + row;
      prefetch_to_l2(source + AHEAD * from.column_stride);
      prefetch_to_l2(source + (AHEAD + 1) * from.column_stride);
      const __m512i even = _mm512_loadu_si512(source), odd = _mm512_loadu_si512(source + from.column_stride);
      const __m512i a = _mm512_unpacklo_epi16(even, odd), b = _mm512_unpackhi_epi16(even, odd);
      float *line = tiles + row / SIDE * steps * TILE_FLOATS + column / 2 * SIDE;
      _mm512_storeu_si512(line, _mm512_permutex2var_epi64(a, low, b));
      _mm512_storeu_si512(line + steps * TILE_FLOATS, _mm512_permutex2var_epi64(a, high, b));
    }
}
