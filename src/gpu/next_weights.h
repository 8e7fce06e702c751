// Memory would idle for microseconds between the two products of a layer. So when a block of the first has asked for
// the last of its own weights, it may bring some of the second's into the L2 cache.
#pragma once

#include "core/product.h"

// Whole rows, `every` apart, which helps all of the next kernel's blocks alike. With groups, they run on from one
// unit's expert to the next's.
typedef struct {
  uint32_t rows, every;
} ffn_next_rows;

// About `bytes` of them, or none if they are not aligned, or too long for that.
static inline ffn_next_rows ffn_plan_next_rows(const ffn_product *p, int64_t bytes) {
  const int64_t strides = p->n | p->next.weight.row_stride | p->next.expert_stride, rows = bytes / (2 * p->n);
  ffn_next_rows plan = {0, 0};
  if (p->next.n == 0 || p->next.n > INT32_MAX || rows == 0) return plan;
  if (p->next.weight.column_stride != 1 || (uintptr_t)p->next.weight.data % 16 || strides % 8) return plan;
  plan.every = (uint32_t)ffn_ceil_div(p->next.n, rows);
  plan.rows = (uint32_t)(plan.every > 1 ? p->next.n / plan.every : rows);
  return plan;
}
