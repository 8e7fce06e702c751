// Which tiles a block of the ring kernel computes.
#pragma once

#include "gpu/device/groups.cuh"
#include "gpu/device/overlap.cuh"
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

// The block's tiles are number blockIdx.x and every gridDim.x-th after it. A larger group is taken plan.tokens at a
// time.
template <bool GROUPED>
struct ring_schedule {
  const ffn_product &p;
  const ffn_ring_plan &plan;
  ffn_ring_groups &groups;
  uint32_t end;

  // Called by every thread. Finding a group's tile takes about as long as multiplying a short one, so the first are
  // found side by side.
  __device__ ring_schedule(const ffn_product &p, const ffn_ring_plan &plan, ffn_ring_groups &groups)
      : p(p), plan(plan), groups(groups), end(plan.tiles) {
    if (GROUPED) {
      if (!p.groups.settled) let_next_kernel_start(false);
      build_group_table(p, plan.tokens, groups.table);
      end *= count_units(groups.table);
      const uint32_t index = blockIdx.x + threadIdx.x * gridDim.x;
      if (threadIdx.x < FFN_COUNT(groups.first_tiles) && index < end) groups.first_tiles[threadIdx.x] = find(index);
    }
    __syncthreads();
  }

  __device__ ffn_ring_group_tile find(uint32_t index) const {
    const group_tile tile = find_group_tile(p, groups.table, plan.tokens, plan.tiles, 16, index);
    const row_span tokens = part_of(tile.group, tile.position.row, plan.tokens);
    return {{tokens.expert, (int32_t)tokens.first, tokens.count}, (int32_t)tile.position.column};
  }

  // `index` is the block's tile number `round`.
  __device__ ring_tile at(uint32_t index, int round) const {
    if (!GROUPED) return {p, plan, {0, plan.tokens}, (int)index};
    const ffn_ring_group_tile tile = round < FFN_COUNT(groups.first_tiles) ? groups.first_tiles[round] : find(index);
    return {p, plan, {tile.tokens.first, tile.tokens.rows, tile.tokens.expert, order_of(p, groups.table)}, tile.column};
  }
};
