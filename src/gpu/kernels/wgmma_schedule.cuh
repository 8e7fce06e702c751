// Which tiles, and which part of k, a block of the wgmma kernel computes. Producers and consumers each walk their own
// copy, and the main loop knows tiles only through it.
#pragma once

#include "gpu/kernels/tiles.h"
#include "gpu/tile_order.cuh"

struct dense_schedule {
  int pair;           // blocks that share their weights: 1 or 2
  int member, split;  // this block's place in its pair, and its pair's in the cluster
  int first_step, end_step;
  int token, column;  // where the current tile starts

  __device__ dense_schedule(const ffn_product &p, const ffn_wgmma_plan &plan, int width)
      : plan(plan), outputs(width / ffn_weight_count(&p)) {
    pair = plan.pair;
    const uint32_t cluster = pair * plan.splits, steps = (uint32_t)ffn_ceil_div(p.k, FFN_TILE_DEPTH);
    member = blockIdx.x & (pair - 1);
    split = blockIdx.x % cluster >> (pair - 1);
    first_step = steps * split / plan.splits;
    end_step = steps * (split + 1) / plan.splits;
    unit = blockIdx.x / cluster;
    clusters = gridDim.x / cluster;
  }

  // Moves on to the next tile. The second of a pair may lie outside the output; it still loads its share.
  __device__ bool next() {
    if (unit >= plan.unit_rows * plan.unit_columns) return false;
    const tile_position tile = tile_at(unit, plan.unit_rows, plan.unit_columns, plan.band);
    token = (tile.row * pair + member) * plan.warpgroups * FFN_WGMMA_ROWS;
    column = tile.column * outputs;
    unit += clusters;
    return true;
  }

  // The rank, in the cluster, of the first block of this block's pair.
  __device__ int pair_rank() const { return split * pair; }

 private:
  const ffn_wgmma_plan &plan;
  int outputs, unit, clusters;
};
