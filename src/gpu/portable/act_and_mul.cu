// The gate on its own, on any GPU. Bound by memory. It assumes no warp width.
//
// Threads are numbered across the whole output, so one wide token spreads over many multiprocessors. Each takes 16
// bytes of it where everything is aligned, and otherwise single elements, a block's width apart.
#include <type_traits>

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

template <ffn_dtype DTYPE, bool INTERLEAVED>
static __global__ void __launch_bounds__(FFN_GATING_THREADS) ragged(const __grid_constant__ ffn_gating job) {
  constexpr int COUNT = FFN_RAGGED_GATING_ELEMENTS, STEP = INTERLEAVED ? 2 : 1;
  const uint64_t first = (uint64_t)blockIdx.x * COUNT * FFN_GATING_THREADS + threadIdx.x;
  const uint32_t short_row = (uint32_t)ffn_min(job.n, FFN_GATING_THREADS + 1);
  const int rows_on = FFN_GATING_THREADS / short_row, columns_on = FFN_GATING_THREADS % short_row;
  const int64_t token = first / (uint64_t)job.n, column = first - token * job.n;
  const void *up = INTERLEAVED ? ffn_element(job.x, DTYPE, 1) : job.up;
  const int64_t up_stride = INTERLEAVED ? job.x_stride : job.up_stride;
  let_next_kernel_start(true);
  wait_for_earlier_kernels();

  // Calls visit(i, row, column) for each of the thread's elements. In long rows, most threads stay within one.
  const auto for_each_own = [&](auto visit) INLINED {
    if (token < job.m && column + (COUNT - 1) * FFN_GATING_THREADS < job.n) {
      UNROLL
      for (int i = 0; i < COUNT; i++) visit(i, token, column + i * FFN_GATING_THREADS);
      return;
    }
    int64_t row = token, at = column;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (row < job.m) visit(i, row, at);
      const bool wraps = at + columns_on >= job.n;
      row += rows_on + wraps;
      at += columns_on - (wraps ? job.n : 0);
    }
  };

  using element = std::conditional_t<DTYPE == FFN_FLOAT32, uint32_t, uint16_t>;
  uint32_t bits[2][COUNT] = {};  // widened only later, so that no load waits for another
  for_each_own([&](int i, int64_t row, int64_t at) {
    bits[0][i] = ((const element *)job.x)[row * job.x_stride + at * STEP];
    bits[1][i] = ((const element *)up)[row * up_stride + at * STEP];
  });
  float values[2][COUNT];
  UNROLL
  for (int i = 0; i < 2 * COUNT; i++)
    values[i % 2][i / 2] =
        DTYPE == FFN_FLOAT32 ? __uint_as_float(bits[i % 2][i / 2]) : widen(DTYPE, bits[i % 2][i / 2]);
  apply_gate(job.gate, values[0], values[1]);
  for_each_own(
      [&](int i, int64_t row, int64_t at) { store_element(DTYPE, job.out, row * job.out_stride + at, values[0][i]); });
}

template <ffn_dtype DTYPE>
static const void *instance(bool aligned, bool interleaved) {
  constexpr int COUNT = DTYPE == FFN_FLOAT32 ? 4 : 8;
  if (aligned) return (const void *)(interleaved ? act_and_mul<DTYPE, COUNT, true> : act_and_mul<DTYPE, COUNT, false>);
  return (const void *)(interleaved ? ragged<DTYPE, true> : ragged<DTYPE, false>);
}

const void *ffn_act_and_mul_kernel(ffn_dtype dtype, bool aligned, bool interleaved) {
  return instance_for(dtype, [&](auto type) { return instance<type.value>(aligned, interleaved); });
}
