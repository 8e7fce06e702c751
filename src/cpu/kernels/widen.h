// Copies a matrix of any type and strides into rows of floats.
#pragma once

#include "core/product.h"
#include "cpu/simd/simd.h"

FFN_INLINE ffn_operand operand_at(ffn_dtype dtype, ffn_operand matrix, int64_t row, int64_t column) {
  matrix.data = ffn_element(matrix.data, dtype, row * matrix.row_stride + column * matrix.column_stride);
  return matrix;
}

FFN_INLINE ffn_operand operand_transposed(ffn_operand matrix) {
  return (ffn_operand){matrix.data, matrix.column_stride, matrix.row_stride};
}

// Writes rows × columns floats, and zeros up to the next multiple of LANES columns.
void SIMD(ffn_cpu_widen)(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *to,
                         int64_t to_stride);
