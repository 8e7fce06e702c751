// The gate on its own, on any GPU. Bound by memory. It assumes no warp width.
//
// Threads are numbered across the whole output, so one wide token spreads over many multiprocessors. Each takes 16
// bytes of it where everything is aligned, and otherwise single elements, a block's width apart.
#include "gpu/device/gate.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/portable/parameters.h"

template <ffn_dtype DTYPE, int COUNT, bool INTERLEAVED>
static __global__ void __launch_bounds__(FFN_GATING_THREADS) act_and_mul(const __grid_constant__ ffn_gating job) {
  const uint64_t run = (uint64_t)blockIdx.x * FFN_GATING_THREADS + threadIdx.x, runs_per_row = (uint64_t)job.n / COUNT;
  const int64_t token = run / runs_per_row, column = (run - token * runs_per_row) * COUNT;
  let_next_kernel_start(true);
  wait_for_earlier_kernels();
  if (token >= job.m) return;

  float inputs[2 * COUNT], gates[COUNT], ups[COUNT];
  const int64_t first = token * job.x_stride + (INTERLEAVED ? 2 : 1) * column;
  load_run<DTYPE, COUNT>(job.x, first, inputs);
  if (INTERLEAVED)
    load_run<DTYPE, COUNT>(job.x, first + COUNT, inputs + COUNT);
  else
    load_run<DTYPE, COUNT>(job.up, token * job.up_stride + column, inputs + COUNT);
  UNROLL
  for (int i = 0; i < COUNT; i++) {
    gates[i] = inputs[INTERLEAVED ? 2 * i : i];
    ups[i] = inputs[INTERLEAVED ? 2 * i + 1 : COUNT + i];
  }
  apply_gate(job.gate, gates, ups);
  store_run<DTYPE, COUNT>(job.out, token * job.out_stride + column, gates);
}

template <ffn_dtype DTYPE>
static __global__ void __launch_bounds__(FFN_GATING_THREADS) ragged(const __grid_constant__ ffn_gating job) {
  constexpr int COUNT = FFN_RAGGED_GATING_ELEMENTS;
  const uint64_t first = (uint64_t)blockIdx.x * COUNT * FFN_GATING_THREADS + threadIdx.x;
  const uint32_t short_row = (uint32_t)ffn_min(job.n, FFN_GATING_THREADS + 1);
  const int rows_on = FFN_GATING_THREADS / short_row, columns_on = FFN_GATING_THREADS % short_row;
  int64_t token = first / (uint64_t)job.n, column = first - token * job.n;
  const void *up = job.interleaved ? ffn_element(job.x, DTYPE, 1) : job.up;
  const int64_t up_stride = job.interleaved ? job.x_stride : job.up_stride;
  let_next_kernel_start(true);
  wait_for_earlier_kernels();

  float gates[COUNT], ups[COUNT];
  int64_t targets[COUNT];
  UNROLL
  for (int i = 0; i < COUNT; i++) {
    const int64_t row = ffn_min(token, job.m - 1), input = column << job.interleaved;
    gates[i] = load_element(DTYPE, job.x, row * job.x_stride + input);
    ups[i] = load_element(DTYPE, up, row * up_stride + input);
    targets[i] = token < job.m ? token * job.out_stride + column : -1;
    const bool wraps = column + columns_on >= job.n;
    token += rows_on + wraps;
    column += columns_on - (wraps ? job.n : 0);
  }
  apply_gate(job.gate, gates, ups);
  UNROLL
  for (int i = 0; i < COUNT; i++)
    if (targets[i] >= 0) store_element(DTYPE, job.out, targets[i], gates[i]);
}

template <ffn_dtype DTYPE>
static const void *instance(bool aligned, bool interleaved) {
  constexpr int COUNT = DTYPE == FFN_FLOAT32 ? 4 : 8;
  if (aligned) return (const void *)(interleaved ? act_and_mul<DTYPE, COUNT, true> : act_and_mul<DTYPE, COUNT, false>);
  return (const void *)ragged<DTYPE>;
}

const void *ffn_act_and_mul_kernel(ffn_dtype dtype, bool aligned, bool interleaved) {
  return instance_for(dtype, [&](auto type) { return instance<type.value>(aligned, interleaved); });
}
