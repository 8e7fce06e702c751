// See next_weights.h.
#pragma once

#include "gpu/device/next_weights.h"
#include "gpu/device/ptx.cuh"

// Called by one warp of each block. expert_of(i) is the expert of unit i of `units`, or negative.
template <class ExpertOf>
DEVICE void prefetch_next_weights(const ffn_product &p, ffn_next_rows plan, uint32_t units, ExpertOf expert_of) {
  if (plan.rows == 0) return;
  const uint32_t n = (uint32_t)p.next.n, share = (plan.rows + gridDim.x - 1) / gridDim.x, first = blockIdx.x * share;
  ROLLED
  for (uint32_t i = first + threadIdx.x % WARP; i < min(first + share, plan.rows); i += WARP) {
    const uint32_t row = i * plan.every;
    if (row / n >= units) return;
    const int32_t expert = expert_of(row / n);
    if (expert >= 0)
      prefetch_bulk(plan.first_row + expert * plan.expert_stride + row % n * plan.row_stride, plan.row_bytes);
  }
}
