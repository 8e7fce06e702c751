// The warps that empty the packed kernel's ring, apart from their main loop.
#pragma once

#include "gpu/decoding/decoders.cuh"
#include "gpu/packed/output.cuh"

template <class Loop>
DEVICE void consume(const ffn_product &p, const ffn_packed_plan &plan, const tile_list &tiles, pipeline ring,
                    uint32_t stages, char *shared, int warp) {
  const int team_size = 1 << plan.team_shift, first_row = (warp >> plan.team_shift) * FFN_PACKED_TEAM_ROWS;
  wait_for_earlier_kernels();
  ROLLED
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const packed_tile tile(p, plan, tiles.at(index, round));
    if (tile.tokens.count == 0) continue;
    packed_output<Loop::TYPE> output(p, plan, tile);
    if constexpr (Loop::HAS_FEW_TOKENS)
      if (plan.held.has_rows && round == 0) complete_norm(p, plan.held, shared, Loop::TYPE);
    float sums[2][Loop::MOST_TOKENS / 2] = {};
    Loop::multiply({p, plan, ring, stages, tile.weights, first_row, tile.tokens.count, warp & team_size - 1, team_size},
                   sums);
    apply_tensor_scales(p, tile.tokens.expert, sums);
    output.finish(sums, (float *)(shared + FFN_PACKED_BARRIER_BYTES), warp, round == 0);
  }
}
