// The gate on its own, on any GPU. Bound by memory. It assumes no warp width.
//
// Threads are numbered across the whole output, so one wide token spreads over many multiprocessors. Each takes 16
// bytes of it where everything is aligned, and one element otherwise.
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
static const void *instance(bool aligned, bool interleaved) {
  constexpr int COUNT = DTYPE == FFN_FLOAT32 ? 4 : 8;
  if (aligned) return (const void *)(interleaved ? act_and_mul<DTYPE, COUNT, true> : act_and_mul<DTYPE, COUNT, false>);
  return (const void *)(interleaved ? act_and_mul<DTYPE, 1, true> : act_and_mul<DTYPE, 1, false>);
}

const void *ffn_act_and_mul_kernel(ffn_dtype dtype, bool aligned, bool interleaved) {
  return instance_for(dtype, [&](auto type) { return instance<type.value>(aligned, interleaved); });
}
