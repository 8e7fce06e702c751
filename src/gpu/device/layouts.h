// Which operands the tensor-core kernels can copy to shared memory as they lie.
#pragma once

#include "core/product.h"

enum {
  FFN_OPERAND_BYTES = 2,  // of an element that the tensor cores multiply
  FFN_CHUNK_BYTES = 16,   // asynchronous copies move aligned chunks
  FFN_CHUNK_ELEMENTS = FFN_CHUNK_BYTES / FFN_OPERAND_BYTES,
  FFN_TILE_DEPTH = 64,          // inputs in a stage of the mma and wgmma kernels
  FFN_MAX_TILED_SIZE = 1 << 29  // they count in 32 bits
};

#define FFN_MAX_COPY_STRIDE (INT64_C(1) << 39)    // elements, in a map of the copy engine
#define FFN_MAX_GATHER_STRIDE (INT64_C(1) << 30)  // elements, so that the bytes fit 32 bits

typedef struct {
  bool x_transposed, weight_transposed;  // dense along tokens or outputs, not along k
  bool interleaved;                      // see ffn_columns_interleaved; gate and up then load as one weight
} ffn_tile_layout;

static inline ffn_tile_layout ffn_tile_layout_of(const ffn_product *p) {
  const ffn_tile_layout layout = {p->x.column_stride != 1, p->weight[0].column_stride != 1, ffn_columns_interleaved(p)};
  return layout;
}

static inline bool ffn_suits_tensor_cores(const ffn_product *p) {
  return ffn_common_dtype(p) == FFN_FLOAT16 || ffn_common_dtype(p) == FFN_BFLOAT16;
}

FFN_INLINE int64_t ffn_weight_rows(const ffn_product *p) { return p->n * ffn_weight_count(p); }

// Native operands of which one or both are float32. See planes.cuh.
static inline bool ffn_suits_planes(const ffn_product *p) {
  const ffn_dtype weights = ffn_native_dtype(p->weight[0].format);
  const bool alike = weights && ffn_native_dtype(ffn_last_weight(p)->format) == weights;
  return alike && (weights == FFN_FLOAT32 || p->x_dtype == FFN_FLOAT32);
}

// Whether runs that lie `stride` apart all start on a chunk.
static inline bool ffn_runs_aligned(const void *data, int64_t stride) {
  return (uintptr_t)data % FFN_CHUNK_BYTES == 0 && stride % FFN_CHUNK_ELEMENTS == 0;
}

// Whether a stage's pieces of those runs lie across the lines of the cache.
static inline bool ffn_straddles_lines(int64_t stride) { return stride % FFN_TILE_DEPTH != 0; }

static inline bool ffn_experts_aligned(const ffn_product *p) {
  return (p->weight[0].expert_stride | ffn_last_weight(p)->expert_stride) % FFN_CHUNK_ELEMENTS == 0;
}

// Runs of `length` elements that are aligned and do not overlap, as the copy engine requires.
static inline bool ffn_has_tidy_runs(const void *data, int64_t length, int64_t stride) {
  return ffn_runs_aligned(data, stride) && stride >= length && stride < FFN_MAX_COPY_STRIDE;
}

// Whether x and the weights lie in whole aligned chunks, once x has been tidied, as the kernels with a ring want them.
static inline bool ffn_lies_in_chunks(const ffn_product *p) {
  const ffn_weight_view *w = &p->weight[0];
  const bool transposed = w->column_stride != 1;
  if (p->k % FFN_CHUNK_ELEMENTS || (transposed && !ffn_suits_tensor_cores(p))) return false;
  return ffn_runs_aligned(w->data, transposed ? w->column_stride : w->row_stride);
}

static inline bool ffn_can_load_x(const ffn_product *p, bool transposed) {
  if (transposed) return p->x.row_stride == 1 && ffn_has_tidy_runs(p->x.data, p->m, p->x.column_stride);
  return ffn_has_tidy_runs(p->x.data, p->k, p->x.row_stride);
}

static inline bool ffn_can_load_weight(const ffn_product *p, const ffn_weight_view *weight, bool transposed) {
  if (transposed) return weight->row_stride == 1 && ffn_has_tidy_runs(weight->data, p->n, weight->column_stride);
  return weight->column_stride == 1 && ffn_has_tidy_runs(weight->data, p->k, weight->row_stride);
}

// Tokens are gathered in whole chunks.
static inline bool ffn_can_gather(const ffn_product *p) {
  const int64_t first = p->weight[0].expert_stride, last = ffn_last_weight(p)->expert_stride;
  return p->k % FFN_CHUNK_ELEMENTS == 0 && p->x.row_stride < FFN_MAX_GATHER_STRIDE && ffn_experts_aligned(p) &&
         (p->groups.experts == 1 || ffn_min(first, last) > 0) && ffn_max(first, last) < FFN_MAX_COPY_STRIDE;
}

// What the wgmma kernel takes, and the mma kernel at most.
static inline bool ffn_can_load_tiles(const ffn_product *p) {
  const ffn_tile_layout layout = ffn_tile_layout_of(p);
  if (!ffn_suits_tensor_cores(p) || p->k == 0 || ffn_max(ffn_max(p->m, p->n), p->k) > FFN_MAX_TILED_SIZE) return false;
  if (!ffn_can_load_x(p, layout.x_transposed)) return false;
  if (p->groups.experts && !ffn_can_gather(p)) return false;
  if (layout.interleaved) return ffn_has_tidy_runs(p->weight[0].data, 2 * p->n, p->weight[0].column_stride);
  return ffn_can_load_weight(p, &p->weight[0], layout.weight_transposed) &&
         ffn_can_load_weight(p, ffn_last_weight(p), layout.weight_transposed);
}
