// Copies x into aligned rows and applies a norm, on any GPU. Bound by latency with few rows, and else by memory. It
// assumes no warp width.
//
// A block takes one row, and reads it once for each of its sums and once more to write it. A thread adds every
// THREADS-th run of four in order; the threads' sums are added in a fixed tree.
#include "gpu/device/across_block.cuh"
#include "gpu/device/norm.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/portable/parameters.h"

constexpr int THREADS = FFN_PORTABLE_THREADS, TURN = 4 * THREADS;

DEVICE four four_of(ffn_dtype dtype, const void *row, int64_t stride, int64_t column, int64_t columns) {
  return load_four(dtype, ffn_element(row, dtype, column * stride), stride, columns - column);
}

// The mean of term(x) over a row. Called by every thread.
template <class Term>
DEVICE float mean_of(const ffn_normalizing &job, const void *row, Term term) {
  float sum = 0;
  for (int64_t column = 4 * threadIdx.x; column < job.columns; column += TURN) {
    const four values = four_of(job.dtype, row, 1, column, job.columns);
    float run = 0;
    UNROLL
    for (int i = 0; i < 4; i++) run += column + i < job.columns ? term(values.at[i]) : 0;
    sum += run;
  }
  return across_block<THREADS>(sum, [](float a, float b) { return a + b; }) / (float)job.columns;
}

DEVICE void normalize_row(const ffn_normalizing &job, const void *row, void *to) {
  const ffn_norm_view &norm = job.norm;
  const float mean = norm.centres ? mean_of(job, row, [](float x) { return x; }) : 0;
  const float factor = factor_for(norm, mean_of(job, row, [&](float x) { return (x - mean) * (x - mean); }));
  for (int64_t column = 4 * threadIdx.x; column < job.columns; column += TURN) {
    four values = four_of(job.dtype, row, 1, column, job.columns), gains = {{1, 1, 1, 1}}, biases = {};
    if (norm.gain.data) gains = four_of(norm.gain.dtype, norm.gain.data, norm.gain.column_stride, column, job.columns);
    if (norm.bias.data) biases = four_of(norm.bias.dtype, norm.bias.data, norm.bias.column_stride, column, job.columns);
    apply_norm(norm, mean, factor, gains.at, biases.at, values.at);
    store_four(job.dtype, ffn_element(to, job.dtype, column), values, job.columns - column);
  }
}

static __global__ void __launch_bounds__(THREADS) normalize(const __grid_constant__ ffn_normalizing job) {
  let_next_kernel_start(true);
  wait_for_earlier_kernels();
  for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x)
    normalize_row(job, address_in(job.dtype, job.from, row, 0), ffn_element(job.to, job.dtype, row * job.to_stride));
}

const void *ffn_normalize_kernel(void) { return (const void *)normalize; }
