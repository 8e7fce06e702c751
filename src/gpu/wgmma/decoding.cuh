// Tall tiles of quantised weights. A warp decodes its rows into registers, which are the instruction's side of 64.
//
// The weights have a ring of their own, whose stages are several steps long, since a step is only 32 bytes of a 4-bit
// row.
//
// A warp decodes a step of one half while the tensor cores multiply its step of the other. With one such warp of each
// warpgroup on a scheduler, the decoding is what bounds it. Each sum adds its products in order of k.
#pragma once

#include "gpu/decoding/operands.cuh"
#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/kernel.cuh"
#include "gpu/wgmma/tall_output.cuh"

constexpr int HALF_WIDTH = FFN_WGMMA_MAX_WIDTH / 2, STEP_RUNS = FFN_TILE_DEPTH / FFN_RUN;

// Its barriers follow those of x's ring.
DEVICE pipeline pipeline_of(const wgmma_memory &memory, const ffn_weights_ring &weights) {
  return {shared_address(memory.barriers()) + 16 * memory.plan.stages, weights.stages};
}

// Calls visit(segment) for each of a tile's stages of weights.
template <class Schedule, class Visit>
DEVICE void for_each_segment(const wgmma_memory &memory, const ffn_weights_ring &weights, pipeline &ring,
                             const Schedule &tiles, Visit visit) {
  const uint32_t length = (memory.plan.step_mask + 1) * FFN_TILE_DEPTH, end = tiles.end_step * FFN_TILE_DEPTH;
  ROLLED
  for (uint32_t first = tiles.first_step * FFN_TILE_DEPTH; first < end; first += length, ring.advance())
    visit(segment{shared_address(memory.weights_ring()) + ring.stage * weights.stage_bytes, first,
                  min(first + length, end)});
}

// The warps share the halves' scales and zero points, and the first also asks for the codes.
template <bool GROUPED>
DEVICE void stage_weights(const ffn_product &p, const wgmma_memory &memory, const ffn_weights_ring &weights,
                          wgmma_schedule<GROUPED> tiles, int warp) {
  const ffn_staging &s = weights.staging;
  pipeline ring = pipeline_of(memory, weights);
  while (tiles.next()) {
    const weight_tile tile = {tiles.tokens.expert, tiles.column, HALF_WIDTH};
    for_each_segment(memory, weights, ring, tiles, [&](segment columns) INLINED {
      ring.wait_until_empty();
      if (warp == 0 && elect_one_lane())
        stage_boxes(p, s, tile, columns, ring.full(), memory.plan.evicts_weights_first);
      ROLLED
      for (int job = 2 * FFN_SCALES + warp; job < 2 * s.part_count; job += weight_warps(GROUPED))
        stage_part(p, s, tile, columns, job % 2, job / 2);
      barrier_arrive_after_copies(ring.full());
    });
  }
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}

using step_weights = decoded_half<STEP_RUNS>;

// Keeps the work on them before this point.
DEVICE step_weights pinned(step_weights weights) {
  UNROLL
  for (int i = 0; i < 2 * STEP_RUNS; i++) pin_registers(weights.runs[i % 2][i / 2].at);
  return weights;
}

template <ffn_dtype DTYPE>
struct decoding_consumer {
  static constexpr int MOST = FFN_DECODING_MAX_TOKENS;
  using schedule = wgmma_schedule<true, true>;

  template <int TOKENS>
  DEVICE void start_products(float (&sums)[MOST / 2], shrinkage &shrunk, const step_weights &weights, uint64_t x,
                             bool accumulate) {
    auto &used = *(float(*)[TOKENS / 2]) sums;
    if (DTYPE == FFN_FLOAT16) pin_registers(used);
    shrunk.change(DTYPE, used, weights.shrinking);
    if (DTYPE == FFN_FLOAT16) pin_registers(used);
    wgmma_begin();
    UNROLL
    for (int i = 0; i < FFN_TILE_DEPTH / 16; i++)
      wgmma_from_registers<DTYPE, TOKENS>(used, weights.fragment(i), x + 2 * i, accumulate || i > 0);
    wgmma_commit();
  }

  // No product may be under way where the loop turns, or the compiler keeps registers for each copy of it. So a turn
  // starts with the second half of the step before. In the first turn, those products are idle and are then
  // overwritten.
  template <class Decoder, int TOKENS>
  DEVICE void multiply_tile(const wgmma_memory &memory, const ffn_weights_ring &weights, pipeline &ring,
                            pipeline &x_ring, const schedule &tiles, const lane_rows &own_rows,
                            float (&sums)[2][MOST / 2], shrinkage (&shrunk)[2]) {
    const ffn_staging &s = weights.staging;
    const auto release = [](uint32_t empty) {
      if (elect_one_lane()) barrier_arrive(empty);
    };
    step_weights second = {};
    uint64_t x = wgmma_descriptor(memory.x(0));
    uint32_t x_in_use = 0;
    int steps_done = 0;
    for_each_segment(memory, weights, ring, tiles, [&](segment columns) INLINED {
      const staged_rows rows = own_rows.in_stage(s, columns);
      ring.wait_until_full();
      ROLLED
      for (uint32_t step = columns.first / FFN_TILE_DEPTH; step < columns.end / FFN_TILE_DEPTH; step++, steps_done++) {
        const uint32_t column = step * FFN_TILE_DEPTH;

        // A branch before each wait keeps the compiler from moving it up into the decoding.
        start_products<TOKENS>(sums[1], shrunk[1], second, x, steps_done > 1);
        const step_weights first = pinned(Decoder::template decode<STEP_RUNS>(s, rows, 0, column));
        x_ring.wait_until_full();
        if (tiles.grouped()) fence_before_async_use();  // gathered tokens came by ordinary copies
        wgmma_wait<0>();

        x = wgmma_descriptor(memory.x(x_ring.stage));
        start_products<TOKENS>(sums[0], shrunk[0], first, x, steps_done > 0);
        second = pinned(Decoder::template decode<STEP_RUNS>(s, rows, 1, column));
        if (steps_done > 0) release(x_in_use);
        x_in_use = x_ring.empty();
        x_ring.advance();
        wgmma_wait<0>();
      }
      barrier_arrive(ring.empty());  // every lane has read from it
    });
    start_products<TOKENS>(sums[1], shrunk[1], second, x, steps_done > 1);
    wgmma_wait<0>();
    pin_registers(sums[0]);
    pin_registers(sums[1]);
    release(x_in_use);
    Decoder::restore_size(sums);
  }

  DEVICE void run(const ffn_product &p, const wgmma_memory &memory, const ffn_weights_ring &weights, pipeline x_ring,
                  int warp) {
    schedule tiles(p, memory.plan, memory.table());
    pipeline ring = pipeline_of(memory, weights);
    tall_output<DTYPE, MOST, schedule> output(p, memory, tiles, warp);
    while (tiles.next()) {
      output.begin_tile();
      const lane_rows own_rows(p, weights.staging, {tiles.tokens.expert, tiles.column, HALF_WIDTH}, 16 * warp);
      float sums[2][MOST / 2];
      forget_registers(sums[0]);
      forget_registers(sums[1]);
      shrinkage shrunk[2];
      with_scaling_decoder<DTYPE, FFN_IN_WGMMA>(weights.staging, [&](auto decoder) INLINED {
        using Decoder = decltype(decoder);
        if constexpr (Decoder::IS_QUICK)  // or else decoding takes as long as the products of a whole tile
          if (tiles.tokens.count <= MOST / 2)
            return multiply_tile<Decoder, MOST / 2>(memory, weights, ring, x_ring, tiles, own_rows, sums, shrunk);
        multiply_tile<Decoder, MOST>(memory, weights, ring, x_ring, tiles, own_rows, sums, shrunk);
      });
      for (int half = 0; half < 2; half++) shrunk[half].change(DTYPE, sums[half], {});
      apply_tensor_scales(p, tiles.tokens.expert, sums);
      output.finish_tile(sums);
      if (memory.plan.splits > 1) return;
    }
  }
};

template <bool GROUPED>
DEVICE void produce_for_decoding(const ffn_product &p, const wgmma_memory &memory, const ffn_weights_ring &weights,
                                 pipeline x_ring, int warp) {
  produce<GROUPED>(p, memory.plan, memory, x_ring, warp,
                   [&](const auto &tiles) INLINED { stage_weights(p, memory, weights, tiles, warp); });
}

// One instance serves products with and without groups, since the main loops take long to compile.
template <ffn_dtype DTYPE>
static __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    decoding_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_wgmma_plan plan,
                    const __grid_constant__ ffn_weights_ring weights) {
  extern __shared__ __align__(1024) char shared[];  // the swizzle's period
  const wgmma_memory memory = {shared, plan};
  const pipeline x_ring = {shared_address(memory.barriers()), plan.stages};
  const int warp = warp_index();
  const bool grouped = p.groups.experts;
  if (threadIdx.x < 2) prefetch_tensor_map(&weights.staging.boxes[threadIdx.x]);
  pipeline_of(memory, weights).init(weight_warps(grouped) * WARP, WARPGROUP * plan.warpgroups);
  if (grouped)
    prepare_block<true>(p, plan, memory, x_ring, false);
  else
    prepare_block<false>(p, plan, memory, x_ring, false);

  if (warp < 4) {
    shrink_registers<56>();
    if (grouped)
      produce_for_decoding<true>(p, memory, weights, x_ring, warp);
    else
      produce_for_decoding<false>(p, memory, weights, x_ring, warp);
  } else {
    grow_registers<224>();
    wait_for_earlier_kernels();
    decoding_consumer<DTYPE>::run(p, memory, weights, x_ring, warp - 4);
    if (plan.splits > 1) add_splits(p, memory, {p, plan, memory.table()}, 2 * HALF_WIDTH, 2 * WARPGROUP);
  }
  if (plan.splits > 1) sync_cluster_relaxed();  // no block leaves while another reads its sums
}
