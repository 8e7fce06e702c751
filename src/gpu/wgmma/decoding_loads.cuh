// The producers of the kernel for quantised weights.
//
// The weights have a ring of their own, whose stages are several steps long, since a step is only 32 bytes of a 4-bit
// row.
#pragma once

#include "gpu/decoding/staging.cuh"
#include "gpu/wgmma/listed_tiles.cuh"
#include "gpu/wgmma/passes.cuh"

// Its barriers follow those of x's ring.
DEVICE pipeline weights_pipeline(const wgmma_memory &memory, const ffn_decoding_plan &own) {
  return {shared_address(memory.barriers()) + 16 * memory.plan.stages, own.stages};
}

template <class Schedule>
DEVICE weight_tile weights_of(const ffn_decoding_plan &own, const Schedule &tiles) {
  return {tiles.tokens.expert, tiles.column, 1 << own.half_shift};
}

// Calls visit(segment) for each of a tile's stages of weights.
template <class Schedule, class Visit>
DEVICE void for_each_segment(const wgmma_memory &memory, const ffn_decoding_plan &own, pipeline &ring,
                             const Schedule &tiles, Visit visit) {
  const uint32_t end = tiles.end_step * FFN_TILE_DEPTH;
  ROLLED
  for (uint32_t first = tiles.first_step * FFN_TILE_DEPTH; first < end; first += own.segment, ring.advance())
    visit(segment{shared_address(memory.weights_ring()) + ring.stage * own.stage_bytes, first,
                  min(first + own.segment, end)});
}

// The first two warps bring the scales and zero points of a half each. The third asks for the codes, and the last for
// x. With groups those two gather x, and the first asks for the codes.
constexpr int SCALES_WARPS = 2, GATHER_THREADS = 2 * WARP;

DEVICE int weight_warps(bool grouped) { return SCALES_WARPS + !grouped; }

// A warp prepares to copy only its own PARTS, since any more would delay its first stage.
template <int PARTS, class Schedule>
DEVICE void stage_weights(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own,
                          Schedule tiles, int warp) {
  const ffn_staging &s = own.staging;
  const int half = warp % 2;
  const bool asks_for_codes = warp == (tiles.grouped() ? 0 : SCALES_WARPS);
  pipeline ring = weights_pipeline(memory, own);
  bool is_early = true;
  while (tiles.next()) {
    const weight_tile tile = weights_of(own, tiles);
    const part_copier scales(p, s, tile, half, FFN_SCALES), zeros(p, s, tile, half, FFN_ZEROS);
    for_each_segment(memory, own, ring, tiles, [&](segment columns) INLINED {
      if (is_early && ring.stage == 1) {  // the first stage would otherwise wait for memory to bring all the others
        barrier_wait(ring.barriers, 0);
        is_early = false;
      }
      ring.wait_until_empty();
      if (asks_for_codes && elect_one_lane())
        stage_boxes(p, s, tile, columns, ring.full(), memory.plan.evicts_weights_first);
      if (PARTS > FFN_SCALES) scales.copy(columns);
      if (PARTS > FFN_ZEROS) zeros.copy(columns);
      barrier_arrive_after_copies(ring.full());
    });
  }
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}

// Into the L2 cache. The splits take turns with the tokens.
template <class Schedule>
DEVICE void prefetch_residual(const ffn_product &p, const ffn_wgmma_plan &plan, const Schedule &tiles) {
  const int end = min(tiles.column + plan.tile_outputs, (int)p.n), lane = threadIdx.x % WARP;
  ROLLED
  for (int column = tiles.column; column < end; column += LINE_BYTES / FFN_OPERAND_BYTES) {
    ROLLED
    for (int token = lane * plan.splits + tiles.split; token < tiles.tokens.count; token += WARP * plan.splits)
      prefetch_line(residual_column(p, column).template at<char>((int)tiles.tokens.first + token));
  }
}

// The decoders need nearly every cycle of its scheduler, so this warp does no more than it must.
template <class Schedule>
DEVICE void load_dense_x(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own, pipeline ring,
                         Schedule tiles) {
  const ffn_wgmma_plan &plan = memory.plan;
  while (tiles.next()) {
    const CUtensorMap *map = tiles.tokens.count == plan.body.tile_tokens ? &plan.x.whole : &plan.x.last;
    wait_for_earlier_kernels();
    ROLLED
    for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance()) {
      ring.wait_until_empty();
      if (!elect_one_lane()) continue;
      barrier_arrive_expecting(ring.full(), tiles.tokens.count * LINE_BYTES);
      load_box(memory.x(ring.stage), map, {step * FFN_TILE_DEPTH, (int)tiles.tokens.first, 0}, ring.full(), 0, false);
    }
    if (own.ends_quickly && p.residual.data) prefetch_residual(p, plan, tiles);
  }
}

template <class Schedule>
DEVICE void produce_for_decoding(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own,
                                 pipeline x_ring, const Schedule &tiles, int warp) {
  if (warp < weight_warps(tiles.grouped())) {
    with_constant<1, FFN_PARTS>(warp < SCALES_WARPS ? own.staging.part_count : 1, [&](auto parts) INLINED {
      stage_weights<decltype(parts)::value>(p, memory, own, tiles, warp);
    });
  } else if (tiles.grouped()) {
    wait_for_earlier_kernels();
    gather_tokens<GATHER_THREADS, FFN_DECODING_MAX_TOKENS>(p, memory, x_ring, tiles, threadIdx.x - SCALES_WARPS * WARP);
  } else {
    load_dense_x(p, memory, own, x_ring, tiles);
  }
}
