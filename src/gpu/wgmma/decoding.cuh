// Tall tiles of quantised weights. A warp decodes its rows into registers, which are the instruction's side of 64.
//
// The weights have a ring of their own, whose stages are several steps long, since a step is only 32 bytes of a 4-bit
// row.
//
// A warp decodes one of a step's two parts while the tensor cores multiply the other. Usually the parts are the halves
// of a tile of 256 rows and up to 128 tokens, and the decoding is what bounds it. A LONG tile has 128 rows and 256
// tokens, and so half the decoding. There each warpgroup takes one half, and the parts are the step's two runs.
//
// Each sum adds its products in order of k.
#pragma once

#include "gpu/decoding/operands.cuh"
#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/kernel.cuh"
#include "gpu/wgmma/tall_output.cuh"

template <bool LONG>
constexpr int HALF_WIDTH = LONG ? FFN_LONG_TILE_WIDTH / 2 : FFN_WGMMA_MAX_WIDTH / 2;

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
template <bool LONG, bool GROUPED>
DEVICE void stage_weights(const ffn_product &p, const wgmma_memory &memory, const ffn_weights_ring &weights,
                          wgmma_schedule<GROUPED> tiles, int warp) {
  const ffn_staging &s = weights.staging;
  pipeline ring = pipeline_of(memory, weights);
  while (tiles.next()) {
    const weight_tile tile = {tiles.tokens.expert, tiles.column, HALF_WIDTH<LONG>};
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

// Keeps the work on them before this point.
template <int RUNS>
DEVICE decoded_half<RUNS> pinned(decoded_half<RUNS> weights) {
  UNROLL
  for (int i = 0; i < 2 * RUNS; i++) pin_registers(weights.runs[i % 2][i / 2].at);
  return weights;
}

// Gives the sums to the same thread of the other warpgroup, and takes its sums for them.
template <int COUNT>
DEVICE void trade_sums(const wgmma_memory &memory, float (&sums)[COUNT]) {
  constexpr int THREADS = 2 * WARPGROUP, AT_ONCE = FFN_WGMMA_TALL_STAGING / WARP / sizeof(four);
  four *const places = (four *)memory.staging();
  const int own = threadIdx.x - WARPGROUP, other = own ^ WARPGROUP;
  UNROLL
  for (int first = 0; first < COUNT; first += 4 * AT_ONCE) {
    float *const part = sums + first;
    sync_some_threads(THREADS);
    UNROLL
    for (int i = 0; i < AT_ONCE; i++)
      places[i * THREADS + own] = {{part[4 * i], part[4 * i + 1], part[4 * i + 2], part[4 * i + 3]}};
    sync_some_threads(THREADS);
    UNROLL
    for (int i = 0; i < AT_ONCE; i++) {
      const four taken = places[i * THREADS + other];
      UNROLL
      for (int j = 0; j < 4; j++) part[4 * i + j] = taken.at[j];
    }
  }
  sync_some_threads(THREADS);
}

template <ffn_dtype DTYPE, bool LONG>
struct decoding_consumer {
  static constexpr int MOST = FFN_DECODING_MAX_TOKENS, PART_RUNS = FFN_TILE_DEPTH / FFN_RUN / (LONG ? 2 : 1);
  using schedule = wgmma_schedule<!LONG, !LONG>;
  using part_weights = decoded_half<PART_RUNS>;
  using tile_sums = float[2][MOST / 2];  // by half or, while a long tile is multiplied, one after another

  template <class Decoder>
  DEVICE part_weights decode_part(const ffn_staging &s, const staged_rows &rows, int part, uint32_t column) {
    return pinned(Decoder::template decode<PART_RUNS>(s, rows, LONG ? 0 : part, column, LONG ? part * FFN_RUN : 0));
  }

  template <int TOKENS>
  DEVICE auto &sums_of_part(tile_sums &sums, int part) {
    return *(float(*)[TOKENS / 2]) sums[LONG ? 0 : part];
  }

  template <int TOKENS>
  DEVICE void start_products(tile_sums &sums, shrinkage (&shrunk)[2], int part, const part_weights &weights, uint64_t x,
                             bool accumulate) {
    auto &used = sums_of_part<TOKENS>(sums, part);
    if (DTYPE == FFN_FLOAT16) pin_registers(used);
    shrunk[LONG ? 0 : part].change(DTYPE, used, weights.shrinking);
    if (DTYPE == FFN_FLOAT16) pin_registers(used);
    if (LONG) x += part * FFN_RUN * FFN_OPERAND_BYTES / 16;  // in a descriptor's units
    wgmma_begin();
    UNROLL
    for (int i = 0; i < PART_RUNS * FFN_RUN / 16; i++)
      wgmma_from_registers<DTYPE, TOKENS>(used, weights.fragment(i), x + 2 * i, accumulate || i > 0);
    wgmma_commit();
  }

  // No product may be under way where the loop turns, or the compiler keeps registers for each copy of it. So a turn
  // starts with the second part of the step before. In the first turn, those products are idle and are then
  // overwritten.
  template <class Decoder, int TOKENS>
  DEVICE void multiply_tile(const wgmma_memory &memory, const ffn_weights_ring &weights, pipeline &ring,
                            pipeline &x_ring, const schedule &tiles, const lane_rows &own_rows, tile_sums &sums,
                            shrinkage (&shrunk)[2]) {
    const ffn_staging &s = weights.staging;
    const auto release = [](uint32_t empty) {
      if (elect_one_lane()) barrier_arrive(empty);
    };
    part_weights second = {};
    uint64_t x = wgmma_descriptor(memory.x(0));
    uint32_t x_in_use = 0;
    int steps_done = 0;
    const auto start_second = [&]() INLINED {
      start_products<TOKENS>(sums, shrunk, 1, second, x, steps_done > (LONG ? 0 : 1));
    };
    for_each_segment(memory, weights, ring, tiles, [&](segment columns) INLINED {
      const staged_rows rows = own_rows.in_stage(s, columns);
      ring.wait_until_full();
      ROLLED
      for (uint32_t step = columns.first / FFN_TILE_DEPTH; step < columns.end / FFN_TILE_DEPTH; step++, steps_done++) {
        const uint32_t column = step * FFN_TILE_DEPTH;

        // A branch before each wait keeps the compiler from moving it up into the decoding.
        start_second();
        const part_weights first = decode_part<Decoder>(s, rows, 0, column);
        x_ring.wait_until_full();
        if (tiles.grouped()) fence_before_async_use();  // gathered tokens came by ordinary copies
        wgmma_wait<0>();

        x = wgmma_descriptor(memory.x(x_ring.stage));
        start_products<TOKENS>(sums, shrunk, 0, first, x, steps_done > 0);
        second = decode_part<Decoder>(s, rows, 1, column);
        if (steps_done > 0) release(x_in_use);
        x_in_use = x_ring.empty();
        x_ring.advance();
        wgmma_wait<0>();
      }
      barrier_arrive(ring.empty());  // every lane has read from it
    });
    start_second();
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
    tall_output<DTYPE, MOST, schedule, LONG> output(p, memory, tiles, warp);
    while (tiles.next()) {
      output.begin_tile();
      const weight_tile tile = {tiles.tokens.expert, tiles.column, HALF_WIDTH<LONG>};
      const lane_rows own_rows(p, weights.staging, tile, 16 * (LONG ? warp % 4 : warp), LONG ? warp / 4 : 0);
      tile_sums sums;
      forget_registers(sums[0]);
      forget_registers(sums[1]);
      shrinkage shrunk[2];
      with_scaling_decoder<DTYPE, FFN_IN_WGMMA>(weights.staging, [&](auto decoder) INLINED {
        using Decoder = decltype(decoder);
        if constexpr (Decoder::IS_QUICK && !LONG)  // or else decoding takes as long as the products of a whole tile
          if (tiles.tokens.count <= MOST / 2)
            return multiply_tile<Decoder, MOST / 2>(memory, weights, ring, x_ring, tiles, own_rows, sums, shrunk);
        multiply_tile<Decoder, LONG ? FFN_LONG_TILE_TOKENS : MOST>(memory, weights, ring, x_ring, tiles, own_rows, sums,
                                                                   shrunk);
      });
      if (LONG) shrunk[1] = shrunk[0];
      for (int half = 0; half < 2; half++) shrunk[half].change(DTYPE, sums[half], {});
      if (LONG && warp < 4) trade_sums(memory, sums[1]);  // so that each has both halves of its own tokens
      if (LONG && warp >= 4) trade_sums(memory, sums[0]);
      apply_tensor_scales(p, tiles.tokens.expert, sums);
      output.finish_tile(sums);
      if (memory.plan.splits > 1) return;
    }
  }
};

template <bool LONG, bool GROUPED>
DEVICE void produce_for_decoding(const ffn_product &p, const wgmma_memory &memory, const ffn_weights_ring &weights,
                                 pipeline x_ring, int warp) {
  produce<GROUPED>(p, memory.plan, memory, x_ring, warp,
                   [&](const auto &tiles) INLINED { stage_weights<LONG>(p, memory, weights, tiles, warp); });
}

// One instance serves products with and without groups, since the main loops take long to compile. Groups have no long
// tiles.
template <ffn_dtype DTYPE, bool LONG>
static __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    decoding_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_wgmma_plan plan,
                    const __grid_constant__ ffn_weights_ring weights) {
  extern __shared__ __align__(1024) char shared[];  // the swizzle's period
  const wgmma_memory memory = {shared, plan};
  const pipeline x_ring = {shared_address(memory.barriers()), plan.stages};
  const int warp = warp_index();
  const bool grouped = !LONG && p.groups.experts;
  if (threadIdx.x < 2) prefetch_tensor_map(&weights.staging.boxes[threadIdx.x]);
  pipeline_of(memory, weights).init(weight_warps(grouped) * WARP, WARPGROUP * plan.warpgroups);
  if (grouped)
    prepare_block<true>(p, plan, memory, x_ring, false);
  else
    prepare_block<false>(p, plan, memory, x_ring, false);

  if (warp < 4) {
    shrink_registers<56>();
    if (grouped)
      produce_for_decoding<LONG, true>(p, memory, weights, x_ring, warp);
    else
      produce_for_decoding<LONG, false>(p, memory, weights, x_ring, warp);
  } else {
    grow_registers<224>();
    wait_for_earlier_kernels();
    decoding_consumer<DTYPE, LONG>::run(p, memory, weights, x_ring, warp - 4);
    if (plan.splits > 1) add_splits(p, memory, {p, plan, memory.table()}, 2 * HALF_WIDTH<LONG>, 2 * WARPGROUP);
  }
  if (plan.splits > 1) sync_cluster_relaxed();  // no block leaves while another reads its sums
}
