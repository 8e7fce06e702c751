// Views of a strided matrix.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

FFN_INLINE ffn_operand operand_at(ffn_dtype dtype, ffn_operand matrix, int64_t row, int64_t column) {
  matrix.data = ffn_element(matrix.data, dtype, row * matrix.row_stride + column * matrix.column_stride);
  return matrix;
}

// See ffn_cpu_widener.
FFN_INLINE void widen(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *to, int64_t to_stride) {
  SIMD(ffn_cpu_widen)(dtype, from, rows, columns, to, to_stride);
}
