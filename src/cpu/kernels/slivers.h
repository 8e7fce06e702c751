// How outer.c lays out its operands, in words: floats or, with the bfloat16 dot product, pairs of neighbours along k.
// x is [chunk of k][token][k]. A sliver is WIDTH rows of the weights over part of k, as [k][row].
#pragma once

#include "cpu/kernels/operand.h"

enum {
  VECTORS = TAKES_PAIRS       ? 4
            : REGISTERS == 32 ? 3
                              : 2,  // sums of pairs are rounded two vectors at a time
  WIDTH = VECTORS * LANES,
  CHUNK = FFN_CPU_PACKING_STEP,
  PAIRED = 2 * LANES,  // elements in a vector of pairs
};

// Between tokens, in the chunk that has this column.
FFN_INLINE int64_t x_stride(int64_t k, int64_t column) {
  return ffn_round_up(ffn_ceil_div(ffn_min(CHUNK, k - column / CHUNK * CHUNK), PER_WORD), LANES);
}

FFN_INLINE int64_t x_offset(int64_t tokens, int64_t column) {
  return (column / CHUNK * CHUNK * tokens + column % CHUNK) / PER_WORD;
}

#if TAKES_PAIRS
// Two neighbouring columns of up to LANES rows of a matrix whose columns are dense. Beyond `columns` they are zero.
FFN_INLINE vec join_columns(ffn_operand matrix, int64_t rows, int64_t columns) {
  rows = ffn_min(rows, LANES);
  const vec evens = vec_gather_pairs(matrix.data, 1, columns > 0 ? rows : 0);
  const vec odds = vec_gather_pairs(operand_at(FFN_BFLOAT16, matrix, 0, 1).data, 1, columns > 1 ? rows : 0);
  return vec_zip_bfloat16(evens, odds, false);
}

static void pack_dense_columns(ffn_operand x, int64_t tokens, int64_t columns, float *packed, int64_t stride) {
  for (int64_t column = 0; column < columns; column += PAIRED)
    for (int64_t token = 0; token < tokens; token += LANES) {
      vec square[LANES];
      UNROLL
      for (int64_t i = 0; i < LANES; i++)
        square[i] =
            join_columns(operand_at(FFN_BFLOAT16, x, token, column + 2 * i), tokens - token, columns - column - 2 * i);
      vec_transpose(square);
      UNROLL
      for (int i = 0; i < LANES; i++)
        if (token + i < tokens) vec_store_floats(packed + (token + i) * stride + column / 2, square[i]);
    }
}

// The last vector has a loop of its own, so that short rows make no decisions.
FFN_INLINE void pack_rows(ffn_operand x, int64_t tokens, int64_t columns, float *packed, int64_t stride) {
  const int64_t whole = columns / PAIRED * PAIRED;
  for (int64_t token = 0; whole && token < tokens; token++)
    for (int64_t column = 0; column < whole; column += PAIRED)
      vec_store_floats(packed + token * stride + column / 2,
                       vec_gather_pairs(operand_at(FFN_BFLOAT16, x, token, column).data, x.column_stride, PAIRED));
  for (int64_t token = 0; whole < columns && token < tokens; token++)
    vec_store_floats(
        packed + token * stride + whole / 2,
        vec_gather_pairs(operand_at(FFN_BFLOAT16, x, token, whole).data, x.column_stride, columns % PAIRED));
}

static void widen_x(ffn_dtype dtype, ffn_operand x, int64_t tokens, int64_t columns, float *to, int64_t stride) {
  (void)dtype;
  if (x.column_stride == 1)
    pack_rows((ffn_operand){x.data, x.row_stride, 1}, tokens, columns, to, stride);
  else if (x.row_stride == 1)
    pack_dense_columns(x, tokens, columns, to, stride);
  else
    pack_rows(x, tokens, columns, to, stride);
}

// From dense columns, whose next sliver it prefetches.
FFN_INLINE void join_sliver(ffn_operand weights, int64_t rows, int64_t columns, float *to) {
  for (int64_t column = 0; column < columns; column += 2, to += WIDTH) {
    UNROLL
    for (int64_t row = 0; row < WIDTH; row += PAIRED) {
      if (row >= rows) break;
      const void *even = operand_at(FFN_BFLOAT16, weights, row, column).data;
      const void *odd = ffn_element(even, FFN_BFLOAT16, weights.column_stride);
      prefetch_to_l2(ffn_element(even, FFN_BFLOAT16, WIDTH));
      prefetch_to_l2(ffn_element(odd, FFN_BFLOAT16, WIDTH));
      const vec evens = vec_gather_pairs(even, 1, rows - row);
      const vec odds = column + 1 < columns ? vec_gather_pairs(odd, 1, rows - row) : vec_zero();
      vec_store_floats(to + row, vec_zip_bfloat16(evens, odds, false));
      vec_store_floats(to + row + LANES, vec_zip_bfloat16(evens, odds, true));
    }
  }
}

static void transpose_sliver(ffn_operand weights, ffn_cpu_area area, float *to) {
  for (int64_t row = 0; row < area.rows; row += LANES)
    for (int64_t column = 0; column < area.columns; column += PAIRED) {
      vec square[LANES];
      UNROLL
      for (int i = 0; i < LANES; i++)
        square[i] = vec_gather_pairs(operand_at(FFN_BFLOAT16, weights, row + i, column).data, weights.column_stride,
                                     row + i < area.rows ? area.columns - column : 0);
      vec_transpose(square);
      UNROLL
      for (int64_t i = 0; i < LANES; i++)
        if (column + 2 * i < area.columns) vec_store_floats(to + (column / 2 + i) * WIDTH + row, square[i]);
    }
}

static void widen_weights(const ffn_cpu_block *block, ffn_cpu_area area, float *to) {
  const ffn_operand weights = native_weights(FFN_BFLOAT16, block, area.row, area.column);
  if (weights.row_stride != 1)
    transpose_sliver(weights, area, to);
  else if (area.rows == WIDTH)
    join_sliver(weights, WIDTH, area.columns, to);
  else
    join_sliver(weights, area.rows, area.columns, to);
}
#else
static void widen_x(ffn_dtype dtype, ffn_operand x, int64_t tokens, int64_t columns, float *to, int64_t stride) {
  widen(dtype, x, tokens, columns, to, stride);
}

static void widen_weights(const ffn_cpu_block *block, ffn_cpu_area area, float *to) {
  const ffn_dtype dtype = native_dtype(block);
  widen(dtype, ffn_transposed(native_weights(dtype, block, area.row, area.column)), area.columns, area.rows, to, WIDTH);
}
#endif
