// The warps that fill the ring. `Loader` brings the rows: see sm80.cu and sm90.cu.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/pipeline.cuh"
#include "gpu/device/shared_norm.cuh"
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

// One operand's part of a stage.
struct ring_piece {
  const char *own_row;
  int rows, bytes;
  int offset;  // along the rows, in bytes
};

// Calls visit(ring_piece) for each of the block's stages until it returns false. A whole x has rows only for the first
// tile.
template <class Schedule, class Visit>
DEVICE void for_each_stage(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, bool of_x,
                           Visit visit) {
  const int k = tiles.inputs(), bytes = of_x ? plan.x_bytes : plan.weight_bytes;
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const ring_tile tile = tiles.at(index, round);
    if (tile.tokens.count == 0) continue;
    const char *own_row =
        (of_x ? own_x_row(p, plan, tile) : own_weight_row(p, plan, tile)) + bytes * tiles.first_input();
    int rows = tile.rows;
    if (of_x) rows = round > 0 && tiles.has_whole_x() ? 0 : tile.tokens.count;
    for (int input = 0; input < k; input += plan.segment)
      if (!visit(ring_piece{own_row + bytes * input, rows, bytes * min(plan.segment, k - input), bytes * input}))
        return;
  }
}

template <class Loader, class Schedule>
DEVICE void produce(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, pipeline ring,
                    uint32_t shared, int warp, bool loads_x) {
  const uint32_t stages = shared + plan.ring_offset + (loads_x ? plan.x_offset : 0);
  const int pitch = loads_x ? plan.x_pitch : plan.pitch;
  bool must_wait = loads_x || !p.constant_weights;
  for_each_stage(p, plan, tiles, loads_x, [&](const ring_piece &piece) {
    const uint32_t target = loads_x && tiles.has_whole_x() ? shared + plan.whole_x_offset + piece.offset
                                                           : stages + ring.stage * plan.stage_bytes;
    ring.wait_until_empty();
    if (must_wait) {  // only now, since finding the first addresses takes a third of a microsecond
      wait_for_earlier_kernels();
      if (!Schedule::GROUPED && loads_x && plan.held.is_shared) wait_for_shared_norm(plan.held, shared);
      must_wait = false;
    }
    Loader::load(warp, target, pitch, piece.own_row, piece.rows, piece.bytes, ring.full(),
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
  for_each_stage(p, plan, tiles, false, [&](const ring_piece &piece) {
    if (loadable-- > 0) return true;
    const int lane = threadIdx.x % WARP;
    if (lane < piece.rows && lane % FFN_RING_CONSUMERS == warp) Loader::prefetch(piece.own_row, min(piece.bytes, left));
    return (left -= piece.bytes) > 0;
  });
}
