// Makes bfloat16 tiles of what is not bfloat16 yet: quantised weights, and an x that may be rounded.
#pragma once

#include "cpu/kernels/amx/copy.h"
#include "cpu/kernels/quantized/values.h"

// A line of each tile belongs to one row, and takes 32 of its columns.
static inline void store_in_tiles(char *const rows[QUADS], int64_t column, const vec values[4]) {
  const __m512i by_quads = _mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0);
  const int64_t offset = column / STEP * TILE_FLOATS * (int64_t)sizeof(float) + column % STEP * 2;
  UNROLL
  for (int64_t i = 0; i < 2; i++) {
    const __m512i rounded = (__m512i)_mm512_cvtne2ps_pbh(values[2 * i + 1], values[2 * i]);
    const words eights = (words)_mm512_permutexvar_epi64(by_quads, rounded);
    UNROLL
    for (int q = 0; q < QUADS; q++) quad_store(rows[q] + offset + 16 * i, eights, q);
  }
}

// Up to 16 rows, as [row][pair]. Lines beyond them keep what they held.
static void decode_tiles(const ffn_cpu_block *block, ffn_cpu_area area, float *tiles) {
  decode_rows(block, area, store_in_tiles, (char *)tiles, LINE_BYTES);
}

// As copy_tiles with pairs first, from a type other than bfloat16.
static void round_tiles(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *tiles, int64_t steps) {
  for (int64_t row = 0; row < rows; row += SIDE)
    for (int64_t column = 0; column < columns; column += STEP) {
      const int64_t height = ffn_min(SIDE, rows - row), width = ffn_min(STEP, columns - column);
      float wide[SIDE][STEP];
      if (height < SIDE || width < STEP) memset(wide, 0, sizeof wide);
      widen(dtype, operand_at(dtype, from, row, column), height, width, wide[0], STEP);
      vec lines[SIDE];
      UNROLL
      for (int i = 0; i < SIDE; i++)
        lines[i] = (vec)_mm512_cvtne2ps_pbh(vec_load_floats(wide[i] + SIDE), vec_load_floats(wide[i]));
      vec_transpose(lines);
      UNROLL
      for (int64_t i = 0; i < SIDE; i++)
        vec_store_floats(tiles + (row / SIDE * steps + column / STEP) * TILE_FLOATS + i * SIDE, lines[i]);
    }
}
