// Views of a strided matrix.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

FFN_INLINE ffn_operand operand_at(ffn_dtype dtype, ffn_operand matrix, int64_t row, int64_t column) {
  matrix.data = ffn_element(matrix.data, dtype, row * matrix.row_stride + column * matrix.column_stride);
  return matrix;
}

#ifndef TAKES_PAIRS
#define TAKES_PAIRS false
#endif
enum { PER_WORD = TAKES_PAIRS ? 2 : 1 };  // elements in each lane of an operand

// See ffn_cpu_widener.
FFN_INLINE void widen(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *to, int64_t to_stride) {
  SIMD(ffn_cpu_widen)(dtype, from, rows, columns, to, to_stride);
}

// The type of a block's weights, in a kernel that takes only native ones.
FFN_INLINE ffn_dtype native_dtype(const ffn_cpu_block *block) { return ffn_native_dtype(block->weight->format); }

// A block's native weights, from its own row and column on.
FFN_INLINE ffn_operand native_weights(ffn_dtype dtype, const ffn_cpu_block *block, int64_t row, int64_t column) {
  const ffn_weight_view *weight = block->weight;
  const ffn_place at = {block->expert, block->first_row + row, column};
  return (ffn_operand){ffn_native_address(dtype, weight, at), weight->row_stride, weight->column_stride};
}

// Some of a block's weights as floats. See ffn_cpu_decoder.
FFN_INLINE void decode(const ffn_cpu_block *block, ffn_cpu_area area, float *to, int64_t to_stride) {
  const ffn_dtype dtype = native_dtype(block);
  if (dtype || TAKES_PAIRS)
    widen(dtype, native_weights(dtype, block, area.row, area.column), area.rows, area.columns, to, to_stride);
  else
    SIMD(ffn_cpu_decode)(block, area, to, to_stride);
}
