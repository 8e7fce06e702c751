// Strided matrices of float32, float16 or bfloat16.
#pragma once

#include "common.h"

// One whose type is known from elsewhere.
typedef struct {
  const void *data;
  int64_t row_stride, column_stride;
} ffn_operand;

FFN_INLINE ffn_operand ffn_transposed(ffn_operand matrix) {
  const ffn_operand transposed = {matrix.data, matrix.column_stride, matrix.row_stride};
  return transposed;
}

// An optional one with a type of its own, such as a bias. Absent if data is NULL.
typedef struct {
  const void *data;
  int64_t row_stride, column_stride;
  ffn_dtype dtype;
} ffn_addend;

FFN_INLINE ffn_addend ffn_addend_from_row(ffn_addend addend, int64_t row) {
  if (addend.data) addend.data = ffn_element(addend.data, addend.dtype, row * addend.row_stride);
  return addend;
}
