// A kernel for few tokens applies a norm itself, which spares a launch. If x is small, each block holds all of it in
// shared memory, and its stages only the weights: see held_x.cuh. Otherwise the blocks share the work: see
// shared_norm.cuh.
#pragma once

#include "gpu/device/layouts.h"

enum {
  FFN_HELD_TOKENS = 16,
  FFN_MOST_HELD_ELEMENTS = 32 << 10,  // more would leave the ring too little room
  FFN_HOLDING_WARPS = 8,
  FFN_FEWEST_BYTES_BESIDE_HELD_X = 72 << 10,
  FFN_HELD_SPARE_BYTES = 256,                        // for its figures and its barrier
  FFN_MOST_SHARING_BLOCKS = 32 * FFN_HOLDING_WARPS,  // a thread writes to each
  FFN_MAILBOX_BYTES = FFN_MOST_SHARING_BLOCKS * FFN_HELD_TOKENS * sizeof(uint64_t),
};

// In bytes, from the start of shared memory.
typedef struct {
  int sums, factors, barrier, rows, pitch, gain, bias, end;
  bool has_rows, is_shared;  // with a norm, one of them is true
  bool by_copy_engine, defers_factor;
  ffn_operand source;  // of a shared norm, whose result is the product's x
} ffn_held_x;

#ifndef __CUDACC__
static inline int ffn_held_vector_bytes(const ffn_product *p, const ffn_addend *vector) {
  return vector->data ? (int)ffn_round_up(p->k * ffn_dtype_bytes(vector->dtype), 128) : 0;
}

// Whether x may be multiplied by the gain alone, and the sums by the norm's factor. bfloat16 has the range for that.
static inline bool ffn_can_defer_factor(const ffn_product *p) {
  const ffn_norm_view *norm = &p->norm;
  const bool is_plain = !norm->centres && !norm->bias.data && (norm->offset == 0 || norm->offset == 1);
  const bool in_bfloat16 = p->x_dtype == FFN_BFLOAT16 && norm->gain.data && norm->gain.dtype == FFN_BFLOAT16;
  return is_plain && in_bfloat16 && norm->step_dtype == FFN_FLOAT32 && !p->normalized.is_wanted;
}

static inline int ffn_held_row_bytes(const ffn_product *p) {
  return (int)ffn_round_up(p->k * ffn_dtype_bytes(p->x_dtype), 128);
}

// Whether a block with so much shared memory holds x.
static inline bool ffn_holds_x(const ffn_product *p, int shared_bytes) {
  if (!p->norm.is_present || p->k > FFN_MOST_HELD_ELEMENTS / p->m) return false;
  const int vector_bytes = ffn_held_vector_bytes(p, &p->norm.gain) + ffn_held_vector_bytes(p, &p->norm.bias);
  return p->m * ffn_held_row_bytes(p) + vector_bytes + FFN_FEWEST_BYTES_BESIDE_HELD_X + FFN_HELD_SPARE_BYTES <=
         shared_bytes;
}

// It starts at `offset`, and held rows are padded by so many bytes. Without a norm it is empty.
static inline ffn_held_x ffn_plan_held_x(const ffn_product *p, bool has_rows, int offset, int padding,
                                         bool by_copy_engine) {
  ffn_held_x held = {.sums = offset, .end = offset};
  if (!p->norm.is_present) return held;
  const int figures_bytes = FFN_HELD_TOKENS * (int)sizeof(float);
  held.factors = held.sums + 2 * figures_bytes;
  held.barrier = held.factors + figures_bytes;
  held.end = held.rows = (int)ffn_round_up(held.barrier + (int)sizeof(uint64_t), 128);
  if (!has_rows) {
    held.is_shared = true;
    held.source = p->x;
    return held;
  }
  held.has_rows = true;
  held.by_copy_engine = by_copy_engine;
  held.defers_factor = ffn_can_defer_factor(p);
  held.pitch = ffn_held_row_bytes(p) + padding;
  held.gain = held.rows + (int)p->m * held.pitch;
  held.bias = held.gain + ffn_held_vector_bytes(p, &p->norm.gain);
  held.end = held.bias + ffn_held_vector_bytes(p, &p->norm.bias);
  return held;
}

// What the kernel is given. That is `p` itself, or else it is made in `copy`.
static inline const ffn_product *ffn_product_after_norm(const ffn_product *p, const ffn_held_x *held,
                                                        ffn_product *copy) {
  if (!held->is_shared) return p;
  *copy = *p;
  copy->x = (ffn_operand){p->normalized.rows, p->k, 1};
  return copy;
}

static inline bool ffn_is_in_chunks(const ffn_addend *vector) {
  return !vector->data || (vector->column_stride == 1 && (uintptr_t)vector->data % FFN_CHUNK_BYTES == 0);
}

// For a product with a norm that such a kernel accepts, so that the rows of x are whole chunks.
static inline bool ffn_can_apply_norm(const ffn_product *p, int multiprocessors) {
  if (p->groups.experts || p->m > FFN_HELD_TOKENS || multiprocessors > FFN_MOST_SHARING_BLOCKS) return false;
  return ffn_is_in_chunks(&p->norm.gain) && ffn_is_in_chunks(&p->norm.bias);
}
#endif
