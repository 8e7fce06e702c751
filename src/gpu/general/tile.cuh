// A tile of the general kernel, and a warp's share in it.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/pipeline.cuh"
#include "gpu/device/tile_list.cuh"
#include "gpu/general/parameters.h"

constexpr int HALF = FFN_GENERAL_WARP_ROWS, MOST_OCTETS = FFN_GENERAL_MANY_TOKENS / 8;
constexpr int CONSUMER_THREADS = FFN_GENERAL_WARPS * WARP;
using warp_sums = float[2][MOST_OCTETS][4];

DEVICE int log2_of(int power) { return 31 - __clz(power); }

DEVICE int outputs_of_a_tile(const ffn_product &p, const ffn_general_plan &plan) {
  return ffn_general_half_width(&plan) * (p.paired ? 1 : 2);
}

struct general_tile {
  row_span tokens;
  uint32_t number, split = 0;  // the first counts across the outputs
  int column, begin, end;      // the last two are inputs

  // The list has a column for each split.
  __device__ general_tile(const ffn_product &p, const ffn_general_plan &plan, block_tile listed)
      : tokens(listed.tokens), number(listed.column) {
    if (plan.splits > 1) split = number % plan.splits, number /= plan.splits;
    column = number * outputs_of_a_tile(p, plan);
    begin = split * plan.split_inputs;
    end = min(begin + plan.split_inputs, (int)p.k);
  }
};

// Calls visit(tile) for each of the block's that has tokens.
template <class Visit>
DEVICE void for_each_tile(const ffn_product &p, const ffn_general_plan &plan, const tile_list &tiles, Visit visit) {
  ROLLED
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    general_tile tile(p, plan, tiles.at(index, round));
    tile.tokens.count = __shfl_sync(~0U, tile.tokens.count, 0);  // or ptxas takes the main loop for divergent
    if (tile.tokens.count > 0) visit(tile);
  }
}

// Its first row and token, and its turn along k.
struct warp_place {
  int row, input, token;

  // `warp` counts from the first consumer.
  __device__ warp_place(const ffn_general_plan &plan, int warp)
      : row((warp & (plan.row_warps - 1)) * HALF),
        input((warp >> log2_of(plan.row_warps)) & (plan.input_warps - 1)),
        token((warp >> log2_of(plan.row_warps * plan.input_warps)) * plan.warp_tokens) {}
};
