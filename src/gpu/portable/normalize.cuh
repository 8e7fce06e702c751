// Copies x and applies a norm, on any GPU. Bound by latency with few rows, and else by memory. It assumes no warp
// width.
//
// A block takes one row. A thread adds every THREADS-th run of eight in order, and the threads' sums are added in a
// fixed tree. It keeps its first runs, and reads any others again for each sum and once more to write them.
//
// DTYPE is that of x, the gain and the bias if they all lie in aligned chunks, and else 0. The bits are the same.
// `Copy` has the width of the copy's rows, and stores a thread's eight values. It may be given some beyond that width.
#pragma once

#include "gpu/device/across_block.cuh"
#include "gpu/device/norm.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/portable/parameters.h"

constexpr int THREADS = FFN_PORTABLE_THREADS, TURN = 8 * THREADS, BATCH = 2;
using eight = float[8];

// A thread's runs in BATCH turns from `column` on, with zeros beyond the row.
template <ffn_dtype DTYPE>
struct batch {
  uint4 chunks[BATCH] = {};

  __device__ __forceinline__ void load(ffn_dtype, const void *row, int64_t, int64_t column, int64_t columns) {
    UNROLL
    for (int i = 0; i < BATCH; i++, column += TURN)
      chunks[i] = column < columns ? *(const uint4 *)ffn_element(row, DTYPE, column) : uint4{};
  }

  __device__ __forceinline__ void read(int turn, eight &values) const { load_run<DTYPE, 8>(&chunks[turn], 0, values); }
};

template <>
struct batch<0> {
  four fours[BATCH][2] = {};

  __device__ __forceinline__ void load(ffn_dtype dtype, const void *row, int64_t stride, int64_t column,
                                       int64_t columns) {
    UNROLL
    for (int i = 0; i < 2 * BATCH; i++) {
      const int64_t first = column + i / 2 * TURN + i % 2 * 4;
      fours[i / 2][i % 2] = load_four(dtype, ffn_element(row, dtype, first * stride), stride, columns - first);
    }
  }

  __device__ __forceinline__ void read(int turn, eight &values) const {
    UNROLL
    for (int i = 0; i < 8; i++) values[i] = fours[turn][i / 4].at[i % 4];
  }
};

template <ffn_dtype DTYPE>
class normalized_row {
  const ffn_normalizing &job;
  int64_t token;
  batch<DTYPE> x, gains;  // the thread's first ones

  __device__ __forceinline__ void load_x(batch<DTYPE> &to, int64_t column) const {
    to.load(job.dtype, address_in(DTYPE ? DTYPE : job.dtype, job.from, token, 0), 1, column, job.columns);
  }

  __device__ __forceinline__ void load_vector(batch<DTYPE> &to, const ffn_addend &vector, int64_t column) const {
    if (vector.data) to.load(vector.dtype, vector.data, vector.column_stride, column, job.columns);
  }

  // Of x or of (x - centre)².
  template <bool SQUARES>
  __device__ __forceinline__ float mean_of(float centre) const {
    batch<DTYPE> own = x;
    float sum = 0;
    ROLLED
    for (int64_t first = 8 * threadIdx.x;; load_x(own, first)) {
      const int left = (int)ffn_min(job.columns - first, BATCH * TURN);
      UNROLL
      for (int turn = 0; turn < BATCH; turn++) {
        eight values;
        own.read(turn, values);
        float run = 0;
        UNROLL
        for (int i = 0; i < 8; i++) {
          const float term = values[i] - centre;
          if (turn * TURN + (DTYPE ? 0 : i) < left) run = SQUARES ? fmaf(term, term, run) : run + term;
        }
        sum += run;
      }
      if ((first += BATCH * TURN) >= job.columns) break;
    }
    return across_block<THREADS>(sum, [](float a, float b) { return a + b; }) / (float)job.columns;
  }

 public:
  __device__ __forceinline__ normalized_row(const ffn_normalizing &job, int64_t token) : job(job), token(token) {
    load_x(x, 8 * threadIdx.x);
    load_vector(gains, job.norm.gain, 8 * threadIdx.x);
  }

  // Called by every thread.
  template <class Copy>
  __device__ __forceinline__ void write() {
    const ffn_norm_view &norm = job.norm;
    const float mean = norm.centres ? mean_of<false>(0) : 0, factor = factor_for(norm, mean_of<true>(mean));
    ROLLED
    for (int64_t first = 8 * threadIdx.x;; load_x(x, first), load_vector(gains, norm.gain, first)) {
      batch<DTYPE> biases;
      load_vector(biases, norm.bias, first);
      UNROLL
      for (int turn = 0; turn < BATCH; turn++) {
        eight values, gain = {1, 1, 1, 1, 1, 1, 1, 1}, bias;
        x.read(turn, values);
        if (norm.gain.data) gains.read(turn, gain);
        biases.read(turn, bias);
        apply_norm(norm, mean, factor, gain, bias, values);
        Copy::template store<DTYPE>(job, token, first + turn * TURN, values);
      }
      first += BATCH * TURN;
      if (first - 8 * threadIdx.x >= Copy::width(job)) break;
    }
  }
};

template <ffn_dtype DTYPE, class Copy>
static __global__ void __launch_bounds__(THREADS, DTYPE ? 4 : 2)
    normalize(const __grid_constant__ ffn_normalizing job) {
  // The gain would otherwise come from memory, long after x. Writes go through the same L2 cache, so it may be early.
  if (DTYPE && job.norm.gain.data && blockIdx.x == 0 && threadIdx.x == 0)
    prefetch_bulk(job.norm.gain.data, (int)ffn_min(job.columns, 4 * BATCH * TURN) * (int)ffn_dtype_bytes(job.dtype));
  let_next_kernel_start(true);
  wait_for_earlier_kernels();
  ROLLED
  for (int64_t token = blockIdx.x; token < job.rows; token += gridDim.x)
    normalized_row<DTYPE>(job, token).template write<Copy>();
}

template <class Copy>
static const void *normalize_instance(ffn_dtype chunk_dtype) {
  if (chunk_dtype == FFN_BFLOAT16) return (const void *)normalize<FFN_BFLOAT16, Copy>;
  return chunk_dtype == FFN_FLOAT16 ? (const void *)normalize<FFN_FLOAT16, Copy> : (const void *)normalize<0, Copy>;
}
