// The Hadamard transform: out = scale · (M ⊗ S) x on each run of order · 2^bits elements. The API layer has validated
// it.
#pragma once

#include "core/product.h"

enum {
  FFN_MAX_ORDER = 256,
  FFN_SIGN_TABLE = 4096,  // 16 circulants, each of up to 256 diagonals
};

// Every built-in M is made of circulants, so M[a][b] is entry row[a] + column[b] of a short table.
typedef struct {
  uint16_t row[FFN_MAX_ORDER], column[FFN_MAX_ORDER];
  uint32_t negative[FFN_SIGN_TABLE / 32];
  int32_t entries;
} ffn_signs;

FFN_INLINE bool ffn_entry_is_negative(const ffn_signs *signs, int entry) {
  return signs->negative[entry / 32] >> entry % 32 & 1;
}

typedef struct {
  int64_t m, runs_per_row;
  int32_t order, bits;
  ffn_dtype dtype, matrix_dtype;
  float scale;
  const void *x;
  void *out;  // may be x
  int64_t x_stride, out_stride;
  ffn_operand matrix;      // the caller's M, if it has a dtype
  const ffn_signs *signs;  // else ours, in host memory, unless M is [1]
} ffn_transform;

FFN_INLINE int32_t ffn_run_length(const ffn_transform *job) { return job->order << job->bits; }
FFN_INLINE bool ffn_has_matrix(const ffn_transform *job) { return job->matrix_dtype || job->signs; }

// Where a run starts, in a matrix with the given row stride.
FFN_INLINE int64_t ffn_run_start(const ffn_transform *job, int64_t run, int64_t stride) {
  if (job->runs_per_row == 1) return run * stride;
  return run / job->runs_per_row * stride + run % job->runs_per_row * ffn_run_length(job);
}
