// The warps that fill the ring. `Loader` brings the rows: see sm80.cu and sm90.cu.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/pipeline.cuh"
#include "gpu/ring/schedule.cuh"

// Lane i looks after row i of a tile.
DEVICE const char *own_x_row(const ffn_product &p, const ffn_ring_plan &plan, const ring_tile &tile) {
  const int token = min((int)threadIdx.x % WARP, tile.tokens.count - 1);
  return (const char *)p.x.data + tile.tokens.x_row(p, token) * p.x.row_stride * plan.x_bytes;
}

DEVICE const char *own_weight_row(const ffn_product &p, const ffn_ring_plan &plan, const ring_tile &tile) {
  const int lane = threadIdx.x % WARP, half = lane >= tile.half_width;
  const int64_t row = first_row_of_half(p, half, tile.column, tile.half_width) + lane - half * tile.half_width;
  const ffn_weight_view &weight = p.weight[p.paired ? half : 0];
  return (const char *)weight.data +
         (tile.tokens.expert * weight.expert_stride + row * weight.row_stride) * plan.weight_bytes;
}

// Calls visit(the lane's own segment, rows, bytes) for each of the block's stages until it returns false.
template <class Schedule, class Visit>
DEVICE void for_each_stage(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, bool of_x,
                           Visit visit) {
  const int k = (int)p.k, bytes = of_x ? plan.x_bytes : plan.weight_bytes;
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const ring_tile tile = tiles.at(index, round);
    if (tile.tokens.count == 0) continue;
    const char *own_row = of_x ? own_x_row(p, plan, tile) : own_weight_row(p, plan, tile);
    const int rows = of_x ? tile.tokens.count : tile.rows;
    for (int input = 0; input < k; input += plan.segment)
      if (!visit(own_row + bytes * input, rows, bytes * min(plan.segment, k - input))) return;
  }
}

template <class Loader, class Schedule>
DEVICE void produce(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, pipeline ring,
                    uint32_t stages, int warp, bool loads_x) {
  if (loads_x) stages += plan.x_offset;
  const int pitch = loads_x ? plan.x_pitch : plan.pitch;
  for_each_stage(p, plan, tiles, loads_x, [&](const char *own_row, int rows, int bytes) {
    ring.wait_until_empty();
    Loader::load(warp, stages + ring.stage * plan.stage_bytes, pitch, own_row, rows, bytes, ring.full(),
                 !loads_x && plan.evicts_weights_first);
    ring.advance();
    return true;
  });
  Loader::finish_loading();
}

// Keeps memory busy while the previous kernel ends, with the first weights that cannot be loaded yet. It is safe for
// weights that are still being written, too, because writes go through the same L2 cache.
template <class Loader, class Schedule>
DEVICE void prefetch(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, int warp) {
  int loadable = p.constant_weights ? plan.stages : 0, left = plan.prefetch_bytes;
  for_each_stage(p, plan, tiles, false, [&](const char *own_row, int rows, int bytes) {
    if (loadable-- > 0) return true;
    const int lane = threadIdx.x % WARP;
    if (lane < rows && lane % FFN_RING_CONSUMERS == warp) Loader::prefetch(own_row, min(bytes, left));
    return (left -= bytes) > 0;
  });
}
