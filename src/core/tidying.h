// A copy of x in aligned rows that do not overlap, with its columns in the order that a weight stores them.
#pragma once

#include "core/product.h"

enum { FFN_TIDY_BYTES = 16 };  // the alignment

typedef struct {
  ffn_operand from;
  int64_t rows, columns;
  ffn_dtype dtype;
  void *to;
  int64_t to_stride;
  ffn_list permutation;  // optional
  ffn_groups groups;     // if each expert has a permutation; then the copy has a row for each of out's
  bool settled;          // those two may be read before the previous kernel has ended
} ffn_tidying;

FFN_INLINE int64_t ffn_tidy_stride(ffn_dtype dtype, int64_t columns) {
  return ffn_round_up(columns, FFN_TIDY_BYTES / ffn_dtype_bytes(dtype));
}

// Whether the source will do as it is. Kernels that gather rows keep their stride in 32 bits.
FFN_INLINE bool ffn_is_tidy(const ffn_tidying *job) {
  const ffn_operand *x = &job->from;
  const bool aligned =
      (uintptr_t)x->data % FFN_TIDY_BYTES == 0 && x->row_stride == ffn_tidy_stride(job->dtype, x->row_stride);
  return aligned && x->column_stride == 1 && x->row_stride >= job->columns && x->row_stride < INT64_C(1) << 30;
}
