// The order in which the many-token kernels visit a block's weights, and the prefetching that runs one piece ahead.
#pragma once

#include <stdlib.h>

#include "cpu/kernels.h"
#include "cpu/kernels/operand.h"

enum { X_SPAN_BYTES = 256 << 10 };  // half of a small second-level cache

// Goes along k within a span, whose x fits the second-level cache, then down the rows, then on to the next span.
typedef struct {
  int64_t height, chunk, span;
  bool by_rows;         // the weights are denser along k than along their rows
  int64_t row, column;  // where the current piece starts; the walk has ended when column reaches k
  int64_t rows, depth;  // its size
} walk;

FFN_INLINE walk walk_to(const ffn_cpu_block *block, walk w, int64_t row, int64_t column) {
  w.row = row;
  w.column = column;
  w.rows = ffn_min(w.height, block->rows - row);
  w.depth = ffn_min(w.chunk, block->k - column);
  return w;
}

// Transposed weights are taken for the whole block at once, so that each of their cache lines is read only once.
FFN_INLINE walk walk_begin(const ffn_cpu_block *block, int64_t height, int64_t chunk, int64_t span) {
  const bool by_rows = !native_dtype(block) || llabs(block->weight->column_stride) <= llabs(block->weight->row_stride);
  const walk w = {.height = by_rows ? height : ffn_round_up(block->rows, height),
                  .chunk = chunk,
                  .span = ffn_max(span / chunk, 1) * chunk,
                  .by_rows = by_rows};
  return walk_to(block, w, 0, 0);
}

FFN_INLINE walk walk_next(const ffn_cpu_block *block, walk w) {
  const int64_t span_begin = w.column / w.span * w.span;
  if (w.column + w.chunk < ffn_min(span_begin + w.span, block->k)) return walk_to(block, w, w.row, w.column + w.chunk);
  if (w.row + w.height < block->rows) return walk_to(block, w, w.row + w.height, span_begin);
  return walk_to(block, w, 0, span_begin + w.span);
}

FFN_INLINE ffn_cpu_area area_of(walk w) { return (ffn_cpu_area){w.row, w.column, w.rows, w.depth}; }

// Steps through the cache lines of one piece.
typedef struct {
  const char *run;
  int64_t offset, run_bytes, pitch, runs;
} prefetcher;

FFN_INLINE prefetcher prefetcher_for(const ffn_cpu_block *block, walk w) {
  const ffn_dtype dtype = native_dtype(block);
  if (!dtype || w.column >= block->k) return (prefetcher){0};
  ffn_operand piece = native_weights(dtype, block, w.row, w.column);
  if (!w.by_rows) piece = ffn_transposed(piece);
  const int64_t bytes = ffn_dtype_bytes(dtype), misalignment = (int64_t)((uintptr_t)piece.data % CACHE_LINE);
  return (prefetcher){.run = piece.data,
                      .run_bytes = (w.by_rows ? w.depth : w.rows) * piece.column_stride * bytes + misalignment,
                      .pitch = piece.row_stride * bytes,
                      .runs = w.by_rows ? w.rows : w.depth};
}

FFN_INLINE void prefetch_next(prefetcher *p) {
  if (p->runs == 0) return;
  prefetch_to_l2(p->run + p->offset);
  p->offset += CACHE_LINE;
  if (p->offset < p->run_bytes) return;
  p->offset = 0;
  p->run += p->pitch;
  p->runs--;
}

// Hands back the first tokens' sums, which were gathered as [row][token].
FFN_INLINE void deliver_transposed(const ffn_cpu_block *block, int64_t tokens, const float *totals, int64_t stride) {
  widen(FFN_FLOAT32, (ffn_operand){totals, 1, stride}, tokens, block->rows, block->sums, block->sums_stride);
}
