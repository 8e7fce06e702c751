// A weight as the API's one reader hands it to the kernels: a logical [experts, n, k] in some format.
//
// It is addressed by expert, row and column. Moving `data` instead would lose the place of an element among the scales.
#pragma once

#include "formats/formats.h"

// One row for each expert. Absent if data is NULL.
typedef struct {
  const void *data;
  int64_t expert_stride;
} ffn_list;

// As ffn_weight, with every default filled in. In a native format all that follows the strides is zero.
typedef struct {
  ffn_format format;
  const void *data;
  int64_t expert_stride, row_stride, column_stride;  // in elements if it is native, and else in bytes between packs
  int64_t first_row, row_step;
  ffn_array scales, zeros;
  int64_t block_rows, block_columns, groups;
  ffn_list tensor_scale, order, permutation;
  bool permuted;  // known without a pointer, as the size of a workspace must be
} ffn_weight_view;

enum { FFN_WEIGHT_PARTS = 6 };  // the arrays that it may point to

// Kernels count columns as they are stored. Only x, and a weight that is written out, follow the permutation.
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

FFN_INLINE int64_t ffn_stored_row(const ffn_weight_view *weight, int64_t row) {
  return weight->first_row + row * weight->row_step;
}

FFN_INLINE bool ffn_is_same_list(const ffn_list *a, const ffn_list *b) {
  return a->data == b->data && a->expert_stride == b->expert_stride;
}

// Clamped to [0, limit), since nobody has checked it on a GPU.
FFN_INLINE int64_t ffn_listed_index(const ffn_list *list, int32_t expert, int64_t column, int64_t limit) {
  return ffn_min(ffn_max(((const int32_t *)list->data)[expert * list->expert_stride + column], 0), limit - 1);
}

// The column of x that a stored column meets.
FFN_INLINE int64_t ffn_input_of(const ffn_weight_view *weight, int32_t expert, int64_t column, int64_t k) {
  return weight->permutation.data ? ffn_listed_index(&weight->permutation, expert, column, k) : column;
}
