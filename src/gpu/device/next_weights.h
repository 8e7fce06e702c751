// Memory would idle for microseconds between the two products of a layer. So when a block of the first has asked for
// the last of its own weights, it may bring some of the second's into the L2 cache.
#pragma once

#include "gpu/device/layouts.h"

// Whole rows, `every` apart, which helps all of the next kernel's blocks alike. With groups, they run on from one
// unit's expert to the next's.
typedef struct {
  uint32_t rows, every, row_bytes;
} ffn_next_rows;

// About `bytes` of them, or none if they are not aligned, or too long for that.
static inline ffn_next_rows ffn_plan_next_rows(const ffn_product *p, int64_t bytes) {
  const ffn_weight_view *next = &p->next.weight;
  ffn_next_rows plan = {0, 0, 0};
  if (p->next.n == 0 || p->next.n > INT32_MAX || next->column_stride != 1 || !ffn_native_dtype(next->format))
    return plan;
  const int64_t row_bytes = ffn_format_bytes(next->format, p->n), rows = bytes / row_bytes;
  const int64_t strides =
      ffn_format_bytes(next->format, next->row_stride) | ffn_format_bytes(next->format, next->expert_stride);
  if (rows == 0 || ((uintptr_t)next->data | (uintptr_t)(row_bytes | strides)) % FFN_CHUNK_BYTES) return plan;
  plan.row_bytes = (uint32_t)row_bytes;
  plan.every = (uint32_t)ffn_ceil_div(p->next.n, rows);
  plan.rows = (uint32_t)(plan.every > 1 ? p->next.n / plan.every : rows);
  return plan;
}
