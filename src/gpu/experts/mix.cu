// Adds up each token's expert rows, on any GPU. Bound by memory. It assumes no warp width.
//
// A thread owns 16 bytes of the output, and adds its slots in order, and then the shared expert and the residual.
#include "gpu/device/elements.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/experts/parameters.h"

// sums += factor · the first `count` elements at `source`
template <ffn_dtype DTYPE, int COUNT>
DEVICE void add_run(float (&sums)[COUNT], float factor, const void *source, int64_t count) {
  UNROLL
  for (int first = 0; first < COUNT; first += 4) {
    const four values = load_four(DTYPE, ffn_element(source, DTYPE, first), 1, count - first);
    UNROLL
    for (int i = 0; i < 4; i++) sums[first + i] = fmaf(factor, values.at[i], sums[first + i]);
  }
}

template <ffn_dtype DTYPE>
static __global__ void __launch_bounds__(FFN_MIX_THREADS) mix(const __grid_constant__ ffn_mixing job) {
  constexpr int COUNT = DTYPE == FFN_FLOAT32 ? 4 : 8, BATCH = 8;
  const uint64_t run = (uint64_t)blockIdx.x * FFN_MIX_THREADS + threadIdx.x, runs_per_row = ffn_ceil_div(job.n, COUNT);
  const int64_t token = run / runs_per_row, column = (run - token * runs_per_row) * COUNT;
  const int top_k = job.choices.top_k;
  let_next_kernel_start(true);
  if (token >= job.m) return wait_for_earlier_kernels();

  // The layer's first product has waited for the ids and weights already.
  float sums[COUNT] = {};
  for (int first = 0; first < top_k; first += BATCH) {
    float weights[BATCH];
    bool wanted[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      const int choice = min(first + i, top_k - 1);
      weights[i] = load_element(job.weights_dtype, job.weights, token * job.weights_stride + choice);
      wanted[i] = (uint64_t)ffn_index_at(&job.choices.ids, token, choice) < (uint64_t)job.experts && first + i < top_k;
    }
    const char *source = ffn_element(job.rows, DTYPE, (token * top_k + first) * job.rows_stride + column);
    wait_for_earlier_kernels();
    uint4 rows[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++)
      if (wanted[i]) rows[i] = *(const uint4 *)ffn_element(source, DTYPE, i * job.rows_stride);
    UNROLL
    for (int i = 0; i < BATCH; i++) {
      if (!wanted[i]) continue;
      float values[COUNT];
      load_run<DTYPE, COUNT>(&rows[i], 0, values);
      UNROLL
      for (int j = 0; j < COUNT; j++) sums[j] = fmaf(weights[i], values[j], sums[j]);
    }
  }

  if (top_k == 0) wait_for_earlier_kernels();
  if (job.shared) {
    const float share = job.shared_logits ? 1 / (1 + expf(-job.shared_logits[token])) : 1;
    add_run<DTYPE>(sums, share, ffn_element(job.shared, DTYPE, token * job.rows_stride + column), job.n - column);
  }
  if (job.residual.data)
    add_run<DTYPE>(sums, 1, ffn_element(job.residual.data, DTYPE, token * job.residual.row_stride + column),
                   job.n - column);
  void *target = ffn_element(job.out, DTYPE, token * job.out_stride + column);
  if (column + COUNT <= job.n && (uintptr_t)target % 16 == 0) return store_run<DTYPE, COUNT>(target, 0, sums);
  UNROLL
  for (int i = 0; i < COUNT; i++)
    if (column + i < job.n) store_element(DTYPE, target, i, sums[i]);
}

const void *ffn_mix_kernel(ffn_dtype dtype) {
  return instance_for(dtype, [](auto type) { return mix<type.value>; });
}
