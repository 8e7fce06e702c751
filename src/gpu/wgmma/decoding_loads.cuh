// The producers of the kernel for quantised weights.
//
// The weights have a ring of their own, whose stages are several steps long, since a step is only 32 bytes of a 4-bit
// row.
#pragma once

#include "gpu/decoding/staging.cuh"
#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/loads.cuh"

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

// The other producers load x.
DEVICE int weight_warps(bool grouped) { return grouped ? 1 : 3; }

// The first warp asks for the codes. The others, if there are any, bring the scales and zero points of a half each.
template <class Schedule>
DEVICE void stage_weights(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own,
                          Schedule tiles, int warp) {
  const ffn_staging &s = own.staging;
  const int jobs = tiles.grouped() || warp > 0 ? 2 * s.part_count : 0;
  pipeline ring = weights_pipeline(memory, own);
  bool is_early = true;
  while (tiles.next()) {
    const weight_tile tile = weights_of(own, tiles);
    for_each_segment(memory, own, ring, tiles, [&](segment columns) INLINED {
      if (is_early && ring.stage == 1) {  // the first stage would otherwise wait for memory to bring all the others
        barrier_wait(ring.barriers, 0);
        is_early = false;
      }
      ring.wait_until_empty();
      if (warp == 0 && elect_one_lane())
        stage_boxes(p, s, tile, columns, ring.full(), memory.plan.evicts_weights_first);
      ROLLED
      for (int job = 2 * FFN_SCALES + warp / 2; job < jobs; job += tiles.grouped() ? 1 : 2)
        stage_part(p, s, tile, columns, job % 2, job / 2);
      barrier_arrive_after_copies(ring.full());
    });
  }
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}

// Called by one thread. The decoders need nearly every cycle of its scheduler, so it does no more than it must.
DEVICE void load_dense_x(const wgmma_memory &memory, pipeline ring, wgmma_schedule<false> tiles) {
  while (tiles.next()) {
    const box_run run = x_boxes(memory, tiles);
    wait_for_earlier_kernels();
    ROLLED
    for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance()) {
      ring.wait_until_empty();
      barrier_arrive_expecting(ring.full(), run.bytes());
      load_box(memory.x(ring.stage), run.map_of(0), {step * FFN_TILE_DEPTH, run.first_row, 0}, ring.full(), 0, false);
    }
  }
}

template <class Schedule>
DEVICE void produce_for_decoding(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own,
                                 pipeline x_ring, const Schedule &tiles, int warp) {
  if (warp < weight_warps(tiles.grouped())) {
    stage_weights(p, memory, own, tiles, warp);
  } else if (tiles.grouped()) {
    wait_for_earlier_kernels();
    gather_tokens(p, memory, x_ring, {p, memory.plan, memory.table()}, threadIdx.x - WARP);
  } else if (elect_one_lane()) {
    load_dense_x(memory, x_ring, {p, memory.plan, memory.table()});
  }
}
