// A kernel for few tokens applies a norm itself, which spares a launch. Each block then holds all of x in shared
// memory, and its stages only the weights. See held_x.cuh.
#pragma once

#include "gpu/device/layouts.h"

enum {
  FFN_HELD_TOKENS = 16,
  FFN_MOST_HELD_ELEMENTS = 32 << 10,  // more would leave the ring so little room that a launch is faster
  FFN_HOLDING_WARPS = 8,
  FFN_FEWEST_BYTES_BESIDE_HELD_X = 72 << 10,
};

// In bytes, from the start of shared memory.
typedef struct {
  int sums, factors, barrier, rows, pitch, gain, bias, end;
  bool by_copy_engine, defers_factor;
} ffn_held_x;

static inline int ffn_held_vector_bytes(const ffn_product *p, const ffn_addend *vector) {
  return vector->data ? (int)ffn_round_up(p->k * ffn_dtype_bytes(vector->dtype), 128) : 0;
}

// Whether x may be multiplied by the gain alone, and the sums by the norm's factor. bfloat16 has the range for that.
static inline bool ffn_can_defer_factor(const ffn_product *p) {
  const ffn_norm_view *norm = &p->norm;
  const bool is_plain = !norm->centres && !norm->bias.data && (norm->offset == 0 || norm->offset == 1);
  const bool in_bfloat16 = p->x_dtype == FFN_BFLOAT16 && norm->gain.data && norm->gain.dtype == FFN_BFLOAT16;
  return is_plain && in_bfloat16 && norm->step_dtype == FFN_FLOAT32 && !p->normalized_x;
}

// Rows are padded by so many bytes. Without a norm it is empty.
static inline ffn_held_x ffn_plan_held_x(const ffn_product *p, int offset, int padding, bool by_copy_engine) {
  ffn_held_x held = {offset, offset, offset, offset, 0, offset, offset, offset, by_copy_engine, false};
  if (!p->norm.is_present) return held;
  const int figures_bytes = FFN_HELD_TOKENS * (int)sizeof(float);
  held.defers_factor = ffn_can_defer_factor(p);
  held.factors = held.sums + 2 * figures_bytes;
  held.barrier = held.factors + figures_bytes;
  held.rows = (int)ffn_round_up(held.barrier + (int)sizeof(uint64_t), 128);
  held.pitch = (int)ffn_round_up(p->k * ffn_dtype_bytes(p->x_dtype), 128) + padding;
  held.gain = held.rows + (int)p->m * held.pitch;
  held.bias = held.gain + ffn_held_vector_bytes(p, &p->norm.gain);
  held.end = held.bias + ffn_held_vector_bytes(p, &p->norm.bias);
  return held;
}

static inline bool ffn_is_in_chunks(const ffn_addend *vector) {
  return !vector->data || (vector->column_stride == 1 && (uintptr_t)vector->data % FFN_CHUNK_BYTES == 0);
}

// For a product with a norm that such a kernel accepts, so that the rows of x are whole chunks.
static inline bool ffn_can_hold_x(const ffn_product *p, int shared_bytes) {
  if (p->groups.experts || p->m > FFN_HELD_TOKENS || p->k > FFN_MOST_HELD_ELEMENTS / p->m) return false;
  if (!ffn_is_in_chunks(&p->norm.gain) || !ffn_is_in_chunks(&p->norm.bias)) return false;
  return ffn_plan_held_x(p, 0, 0, false).end + FFN_FEWEST_BYTES_BESIDE_HELD_X <= shared_bytes;
}
