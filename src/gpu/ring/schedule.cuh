// Which tiles a block of the ring kernel computes.
#pragma once

#include "gpu/device/tile_list.cuh"
#include "gpu/ring/parameters.h"

struct ring_tile {
  row_span tokens;
  int64_t column;
  int width;       // output columns
  int half_width;  // weight rows in the first half
  int rows;        // in both

  __device__ ring_tile(const ffn_product &p, const ffn_ring_plan &plan, row_span tokens, int index)
      : tokens(tokens),
        column((int64_t)index * plan.narrow_width + min(index, plan.wide_tiles)),
        width(plan.narrow_width + (index < plan.wide_tiles)),
        half_width(min(width, FFN_RING_HALF)),
        rows(width * ffn_weight_count(&p)) {}
};

// A larger group is taken plan.tokens at a time.
template <bool IS_GROUPED, bool MAY_BE_HALVED>
struct ring_schedule : tile_list {
  static constexpr bool GROUPED = IS_GROUPED, MAY_HALVE = MAY_BE_HALVED;
  const ffn_ring_plan &plan;

  __device__ ring_schedule(const ffn_product &p, const ffn_ring_plan &plan, ffn_listed_groups &groups)
      : tile_list(p, groups, GROUPED, plan.tokens, 1, plan.tiles << (MAY_HALVE && plan.is_halved)), plan(plan) {}

  __device__ bool is_halved() const { return MAY_HALVE && plan.is_halved; }
  __device__ bool has_whole_x() const { return !GROUPED && plan.whole_x_offset; }

  __device__ ring_tile at(uint32_t index, int round) const {
    const block_tile tile = tile_list::at(index, round);
    return {p, plan, tile.tokens, (int)tile.column >> is_halved()};
  }

  // The block's part of k.
  __device__ int first_input() const { return is_halved() && blockIdx.x % 2 ? plan.inputs : 0; }
  __device__ int inputs() const { return MAY_HALVE ? min(plan.inputs, (int)p.k - first_input()) : (int)p.k; }
};
