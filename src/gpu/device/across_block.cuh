// Reductions over a block's threads, with no assumption about the width of a warp.
#pragma once

#include "gpu/device/macros.cuh"

// Combines the threads' values in a fixed order, and gives every thread the result.
template <int THREADS, class Value, class Combine>
DEVICE Value across_block(Value value, Combine combine) {
  constexpr int SIDE = THREADS == 64 ? 8 : 16;
  static_assert(SIDE * SIDE == THREADS, "two levels");
  __shared__ Value values[THREADS], partial[SIDE];
  const auto fold = [&](const Value *run) {
    Value result = run[0];
    UNROLL
    for (int i = 1; i < SIDE; i++) result = combine(result, run[i]);
    return result;
  };
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < SIDE) partial[threadIdx.x] = fold(values + SIDE * threadIdx.x);
  __syncthreads();
  return fold(partial);
}
