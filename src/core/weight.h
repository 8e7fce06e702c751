// A weight as the API's one reader hands it to the kernels: a logical [experts, n, k] in some format.
//
// It is addressed by expert, row and column. Moving `data` instead would lose the place of an element among the scales.
#pragma once

#include "formats/formats.h"

// One for each block of rows and columns. A native format has none, and then data is NULL.
typedef struct {
  const void *data;
  ffn_dtype dtype;
  int32_t block_rows, block_columns;
  int64_t expert_stride, row_stride, column_stride;
} ffn_scales;

typedef struct {
  ffn_format format;
  const void *data;
  int64_t expert_stride, row_stride, column_stride;  // in elements
  ffn_scales scales;
} ffn_weight_view;

enum { FFN_WEIGHT_PARTS = 2 };  // the arrays that it may point to

typedef struct {
  int32_t expert;
  int64_t row, column;
} ffn_place;

// Where an element of a native weight lies. Kernels pass ffn_native_dtype of its format as a constant.
FFN_INLINE const char *ffn_native_address(ffn_dtype dtype, const ffn_weight_view *weight, ffn_place at) {
  const int64_t index =
      at.expert * weight->expert_stride + at.row * weight->row_stride + at.column * weight->column_stride;
  return ffn_element(weight->data, dtype, index);
}
