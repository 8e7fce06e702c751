// Which rows of a product meet which expert's weights. All of the arrays are on the device.
#pragma once

#include "common.h"

enum { FFN_MAX_GROUPED_ROWS = 1 << 29 };  // kernels count positions in 32 bits

// A matrix of int32 or int64.
typedef struct {
  const void *data;
  ffn_dtype dtype;
  int64_t row_stride;
} ffn_indices;

FFN_INLINE int64_t ffn_index_at(const ffn_indices *indices, int64_t row, int64_t column) {
  const int64_t i = row * indices->row_stride + column;
  return indices->dtype == FFN_INT64 ? ((const int64_t *)indices->data)[i] : ((const int32_t *)indices->data)[i];
}

// The experts that tokens chose. Slot s is choice s % top_k of token s / top_k.
typedef struct {
  ffn_indices ids;  // [tokens, top_k]
  int32_t top_k;
} ffn_choices;

// `experts` if the slot names none of them.
FFN_INLINE int32_t ffn_expert_of_slot(const ffn_choices *choices, int32_t slot, int32_t experts) {
  const int64_t id = ffn_index_at(&choices->ids, slot / choices->top_k, slot % choices->top_k);
  return id >= 0 && id < experts ? (int32_t)id : experts;
}

// A group is a range of positions. Position i stands for row order[i] of out, and for row order[i] / rows_per_x of x.
typedef struct {
  int32_t experts;              // 0 in a dense product
  ffn_indices offsets, counts;  // without counts, offsets has the end of the last group too
  const int32_t *order;         // NULL if positions are rows
  int32_t rows_per_x;
  ffn_choices unsorted;  // if it has ids, they replace all the arrays above, and the kernel sorts them itself
  int32_t most_rows;     // that a group is expected to have at most; with `unsorted`, the number of tokens
  bool settled;          // the arrays were complete before the previous kernel started
} ffn_groups;

typedef struct {
  int32_t expert, first, rows;
} ffn_group;

// Clamped to the m positions that exist.
FFN_INLINE ffn_group ffn_group_of(const ffn_groups *groups, int32_t expert, int64_t m) {
  const int64_t begin = ffn_index_at(&groups->offsets, 0, expert);
  int64_t end = 0;
  if (groups->counts.data) {
    const int64_t count = ffn_max(ffn_index_at(&groups->counts, 0, expert), 0);
    end = begin > 0 && count > m ? m : ffn_min(begin, m) + count;  // without overflow
  } else {
    end = ffn_index_at(&groups->offsets, 0, expert + 1);
  }
  const int64_t first = ffn_min(ffn_max(begin, 0), m);
  const ffn_group group = {expert, (int32_t)first, (int32_t)(ffn_min(ffn_max(end, first), m) - first)};
  return group;
}
