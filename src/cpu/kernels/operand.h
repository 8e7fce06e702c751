// Views of a strided matrix.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

FFN_INLINE ffn_operand operand_at(ffn_dtype dtype, ffn_operand matrix, int64_t row, int64_t column) {
  matrix.data = ffn_element(matrix.data, dtype, row * matrix.row_stride + column * matrix.column_stride);
  return matrix;
}
