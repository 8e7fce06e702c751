// Copies x and applies a norm, on any GPU. Bound by latency with few rows, and else by memory. It assumes no warp
// width.
//
// A block takes one row, and reads it once for each of its sums and once more to write it. A thread adds every
// THREADS-th run of four in order; the threads' sums are added in a fixed tree.
//
// `Copy` has the width of the copy's rows, and stores a thread's four values. It may be given some beyond that width.
#pragma once

#include "gpu/device/across_block.cuh"
#include "gpu/device/norm.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/portable/parameters.h"

constexpr int THREADS = FFN_PORTABLE_THREADS, TURN = 4 * THREADS, BATCH = 4;

// A thread's fours in BATCH turns from `column` on, and anything beyond the row. Aligned ones are all asked for at
// once.
struct batch {
  four at[BATCH];

  __device__ explicit batch(float value) {
    UNROLL
    for (int i = 0; i < BATCH; i++) at[i] = {{value, value, value, value}};
  }

  __device__ __forceinline__ batch(ffn_dtype dtype, const void *row, int64_t stride, int64_t column, int64_t columns) {
    const bool aligned = stride == 1 && columns % 4 == 0 && holds_aligned_four(dtype, row);
    if (aligned && dtype == FFN_BFLOAT16) {
      load_aligned<FFN_BFLOAT16>(row, column, columns);
    } else if (aligned && dtype == FFN_FLOAT16) {
      load_aligned<FFN_FLOAT16>(row, column, columns);
    } else if (aligned) {
      load_aligned<FFN_FLOAT32>(row, column, columns);
    } else {
      UNROLL
      for (int i = 0; i < BATCH; i++, column += TURN)
        at[i] = load_four(dtype, ffn_element(row, dtype, column * stride), stride, columns - column);
    }
  }

  template <ffn_dtype DTYPE>
  __device__ __forceinline__ void load_aligned(const void *row, int64_t column, int64_t columns) {
    UNROLL
    for (int i = 0; i < BATCH; i++)
      at[i] = load_aligned_four(DTYPE, ffn_element(row, DTYPE, ffn_min(column + i * TURN, columns - 4)));
  }
};

// The mean of term(x) over a row. Called by every thread.
template <class Term>
DEVICE float mean_of(const ffn_normalizing &job, const void *row, Term term) {
  float sum = 0;
  ROLLED
  for (int64_t first = 4 * threadIdx.x; first < job.columns; first += BATCH * TURN) {
    const batch x(job.dtype, row, 1, first, job.columns);
    const int left = (int)ffn_min(job.columns - first, BATCH * TURN);
    UNROLL
    for (int turn = 0; turn < BATCH; turn++) {
      float run = 0;
      UNROLL
      for (int i = 0; i < 4; i++) run += turn * TURN + i < left ? term(x.at[turn].at[i]) : 0;
      sum += run;
    }
  }
  return across_block<THREADS>(sum, [](float a, float b) { return a + b; }) / (float)job.columns;
}

DEVICE batch batch_of(const ffn_addend &vector, float otherwise, int64_t column, int64_t columns) {
  return vector.data ? batch(vector.dtype, vector.data, vector.column_stride, column, columns) : batch(otherwise);
}

template <class Copy>
DEVICE void normalize_row(const ffn_normalizing &job, int64_t token) {
  const ffn_norm_view &norm = job.norm;
  const void *row = address_in(job.dtype, job.from, token, 0);
  const float mean = norm.centres ? mean_of(job, row, [](float x) { return x; }) : 0;
  const float factor = factor_for(norm, mean_of(job, row, [&](float x) { return (x - mean) * (x - mean); }));
  ROLLED
  for (int64_t first = 4 * threadIdx.x; first < Copy::width(job); first += BATCH * TURN) {
    batch x(job.dtype, row, 1, first, job.columns);
    const batch gains = batch_of(norm.gain, 1, first, job.columns), biases = batch_of(norm.bias, 0, first, job.columns);
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      apply_norm(norm, mean, factor, gains.at[i].at, biases.at[i].at, x.at[i].at);
      Copy::store(job, token, first + i * TURN, x.at[i]);
    }
  }
}

// They usually come from memory, and are wanted only after the sums.
DEVICE void prefetch_vector(const ffn_addend &vector, int64_t columns) {
  constexpr int APART = 32;
  if (vector.data && APART * threadIdx.x < columns)
    prefetch_nearby(ffn_element(vector.data, vector.dtype, APART * threadIdx.x * vector.column_stride));
}

template <class Copy>
static __global__ void __launch_bounds__(THREADS) normalize(const __grid_constant__ ffn_normalizing job) {
  let_next_kernel_start(true);
  wait_for_earlier_kernels();
  prefetch_vector(job.norm.gain, job.columns);
  prefetch_vector(job.norm.bias, job.columns);
  for (int64_t token = blockIdx.x; token < job.rows; token += gridDim.x) normalize_row<Copy>(job, token);
}
