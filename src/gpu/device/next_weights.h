// Memory would idle for microseconds between the two products of a layer. So when a block of the first has asked for
// the last of its own weights, it may bring some of the second's into the L2 cache.
#pragma once

#include "gpu/device/layouts.h"

// Whole rows, `every` apart, which helps all of the next kernel's blocks alike. With groups, they run on from one
// unit's expert to the next's.
typedef struct {
  uint32_t rows, every, row_bytes;
  const char *first_row;
  int64_t row_stride, expert_stride;  // in bytes
} ffn_next_rows;

// About `bytes` of them, or none if they are not dense and aligned, or too long for that.
static inline ffn_next_rows ffn_plan_next_rows(const ffn_product *p, int64_t bytes) {
  const ffn_weight_view *next = &p->next.weight;
  ffn_next_rows plan = {0, 0, 0, NULL, 0, 0};
  if (p->next.n == 0 || p->next.n > INT32_MAX) return plan;
  const ffn_pack pack = ffn_row_of(next->format).pack;
  const bool native = ffn_native_dtype(next->format);
  const int64_t unit = native ? pack.bytes : 1, row_bytes = ffn_format_bytes(next->format, p->n);
  if (pack.rows != 1 || next->column_stride * unit != pack.bytes || row_bytes == 0 || row_bytes > bytes) return plan;
  plan.first_row = (const char *)next->data + next->first_row * next->row_stride;
  plan.row_stride = next->row_stride * (native ? unit : next->row_step);
  plan.expert_stride = next->expert_stride * unit;
  if (((uintptr_t)plan.first_row | (uintptr_t)(row_bytes | plan.row_stride | plan.expert_stride)) % FFN_CHUNK_BYTES)
    return plan;
  const int64_t rows = bytes / row_bytes;
  plan.row_bytes = (uint32_t)row_bytes;
  plan.every = (uint32_t)ffn_ceil_div(p->next.n, rows);
  plan.rows = (uint32_t)(plan.every > 1 ? p->next.n / plan.every : rows);
  return plan;
}
