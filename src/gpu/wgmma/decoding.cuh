// Quantised weights against more than 16 tokens, on Hopper. Bound by the instructions that decode them, up to about 128
// tokens, and then by the tensor cores.
//
// A warpgroup decodes a step of 64 weight rows into registers, which are the instruction's side of 64, and waits for
// their products. Meanwhile the others decode. Four warpgroups make a tile of 256 rows and up to 128 tokens. A LONG
// tile has two, with 256 tokens, and so half the decoding.
//
// A small layer has too few such tiles to fill the chip, and sums cross between blocks only slowly. So a tile may have
// a half or a quarter of those rows. The warpgroups then repeat the rows, in phases that take the steps in turn.
//
// Each sum adds its products in order of k. Then any phases, splits or earlier shares are added, each in order.
#pragma once

#include <type_traits>

#include "gpu/decoding/operands.cuh"
#include "gpu/wgmma/decoding_loads.cuh"
#include "gpu/wgmma/long_output.cuh"
#include "gpu/wgmma/long_tiles.cuh"
#include "gpu/wgmma/plain_output.cuh"

// Four warpgroups have no registers to spare for sharing tiles.
template <bool LONG>
using tiles_of = std::conditional_t<LONG, long_tiles, listed_tiles>;

template <ffn_dtype DTYPE, bool LONG>
struct decoding_consumer {
  static constexpr int MOST = LONG ? FFN_LONG_TILE_TOKENS : FFN_DECODING_MAX_TOKENS, RUNS = FFN_TILE_DEPTH / FFN_RUN;

  const ffn_product &p;
  const wgmma_memory &memory;
  const ffn_decoding_plan &own;
  int phase;
  pipeline ring, x_ring;
  tiles_of<LONG> tiles;
  uint32_t first_x = kept_for_warp((uint32_t)wgmma_descriptor(memory.x(0)));

  // Beside the sums of 128 tokens, four warpgroups have registers for only half of a step's weights. They ask for the
  // whole step twice, so that it is shrunk alike for any tokens, and the compiler drops the unused half.
  template <int TOKENS, class Decoder>
  __device__ __forceinline__ void multiply_step(const Decoder &decoder, const staged_rows &rows, uint32_t step,
                                                float (&sums)[TOKENS / 2], shrinkage &shrunk) {
    constexpr int AT_ONCE = TOKENS == FFN_DECODING_MAX_TOKENS ? 1 : RUNS;
    const uint64_t x = wgmma_descriptor_from(first_x + x_ring.stage * own.x_stage_chunks);
    UNROLL
    for (int first = 0; first < RUNS; first += AT_ONCE) {
      auto weights = decoder.template decode<RUNS>(own.staging, rows, 0, step * FFN_TILE_DEPTH);
      UNROLL
      for (int i = 0; i < 2 * AT_ONCE; i++) pin_registers(weights.runs[i % 2][first + i / 2].at);
      if (first == 0) {
        shrunk.change(DTYPE, sums, weights.shrinking);
        x_ring.wait_until_full();
        fence_after_others_copies();  // any gathered tokens came by ordinary copies
      }
      wgmma_begin();
      UNROLL
      for (int i = 2 * first; i < 2 * (first + AT_ONCE); i++)
        wgmma_from_registers<DTYPE, TOKENS>(sums, weights.fragment(i), x + 2 * i, true);
      wgmma_commit();
      wgmma_wait<0>();
      pin_registers(sums);
    }
    if (elect_one_lane()) barrier_arrive(x_ring.empty());
    x_ring.advance(own.phases);
  }

  template <int TOKENS, class Decoder>
  __device__ __forceinline__ void multiply_tile(const Decoder &decoder, const lane_rows &own_rows,
                                                float (&all)[MOST / 2], shrinkage &shrunk) {
    auto &sums = *(float(*)[TOKENS / 2]) all;
    for_each_segment(memory, own, ring, tiles, [&](segment columns) INLINED {
      const staged_rows rows = own_rows.in_stage(own.staging, columns);
      const uint32_t end = columns.end / FFN_TILE_DEPTH;
      ring.wait_until_full();
      ROLLED
      for (uint32_t step = columns.first / FFN_TILE_DEPTH + phase; step < end; step += own.phases)
        multiply_step<TOKENS>(decoder, rows, step, sums, shrunk);
      barrier_arrive(ring.empty());  // every lane has read from it
    });
  }

  // Fewer tokens spare a slow decoder too little to be worth the compiler's time.
  template <class Decoder>
  __device__ __forceinline__ void multiply_tokens(const Decoder &decoder, const lane_rows &rows,
                                                  float (&sums)[MOST / 2], shrinkage &shrunk) {
    if constexpr (!LONG && Decoder::IS_QUICK)
      if (tiles.tokens.count <= MOST / 4) return multiply_tile<MOST / 4>(decoder, rows, sums, shrunk);
    if constexpr (!LONG)
      if (tiles.tokens.count <= MOST / 2) return multiply_tile<MOST / 2>(decoder, rows, sums, shrunk);
    multiply_tile<MOST>(decoder, rows, sums, shrunk);
  }

  // Returns whether this block finishes the tile.
  __device__ __forceinline__ bool complete_share(float (&sums)[MOST / 2], consumers team) const {
    const auto sums_of = [&](uint32_t block) { return left_sums<MOST / 2>(own.shares, block, team); };
    if (tiles.end_step < memory.plan.steps) {
      sums_of(blockIdx.x).leave(sums, tiles.tokens.count);
      __syncwarp();
      return false;
    }
    ROLLED
    for (int back = __shfl_sync(~0U, tiles.current().earlier_blocks, 0); back > 0; back--)
      sums_of(blockIdx.x - back).add_to(sums, tiles.tokens.count);
    return true;
  }

  DEVICE void apply_factors(float (&sums)[MOST / 2], float2 factors) {
    UNROLL
    for (int i = 0; i < MOST / 2; i++) sums[i] *= i / 2 % 2 ? factors.y : factors.x;
  }

  __device__ __forceinline__ void end_quickly(float (&sums)[MOST / 2], float2 factors, consumers team) {
    wait_for_earlier_kernels();
    if constexpr (LONG) {
      apply_factors(sums, factors);
      finish_split_long_tile<DTYPE>(p, memory, {tiles.tokens, tiles.column}, tiles.split, team, sums);
    } else {
      finish_plain_tile<DTYPE>(p, memory, own, tiles, team, sums, factors);
    }
  }

  __device__ __forceinline__ void finish_long_piece(float (&sums)[MOST / 2], float2 factors, consumers team) {
    apply_factors(sums, factors);
    if (own.shares.units && !complete_share(sums, team)) return;
    if (memory.plan.stores_lines)
      finish_long_tile<DTYPE>(p, memory, {tiles.tokens, tiles.column}, team, sums);
    else
      finish_decoded_tile<DTYPE>(p, memory, own, tiles, team, sums, {1, 1});
  }

  __device__ __forceinline__ void run() {
    constexpr consumers TEAM = {ffn_decoding_warpgroups(LONG) * WARPGROUP};
    x_ring.stage = phase;
    // The main loops would otherwise work these out again in every step.
    x_ring.barriers = kept_for_warp(x_ring.barriers);
    ring.barriers = kept_for_warp(ring.barriers);
    while (tiles.next()) {
      const warp_rows place(own, TEAM.own() / WARP);
      const lane_rows own_rows(p, own.staging, weights_of(own, tiles), place.in_half, place.half);
      if (!own.ends_quickly) {
        wait_for_earlier_kernels();
        tiles.ask_for_rows(TEAM.own());
        prefetch_for_rows(p, memory.plan, tiles.tokens, tiles.column, TEAM);
      }
      float sums[MOST / 2] = {}, factor;
      shrinkage shrunk;
      with_scaling_decoder<DTYPE, FFN_IN_WGMMA>(own.staging, [&](auto decoder) INLINED {
        multiply_tokens(decoder, own_rows, sums, shrunk);
        factor = decoder.FACTOR_OF_SUMS;
      });
      tiles.read_tile();
      wait_for_copies<0>();
      factor *= tensor_scale_of(p, tiles.tokens.expert, warp_rows(own, TEAM.own() / WARP).half);
      const float2 factors = {factor * inverse_of_power(shrunk.of_row[0]), factor * inverse_of_power(shrunk.of_row[1])};
      if (own.ends_quickly) {
        end_quickly(sums, factors, TEAM);
        break;
      }
      if constexpr (LONG)
        finish_long_piece(sums, factors, TEAM);
      else
        finish_decoded_tile<DTYPE>(p, memory, own, tiles, TEAM, sums, factors);
    }
    if (memory.plan.splits > 1) wait_for_cluster();
  }
};

// One instance serves products with and without groups, since the main loops take long to compile. Groups have no long
// tiles.
template <ffn_dtype DTYPE, bool LONG>
static __global__ void __launch_bounds__((ffn_decoding_warpgroups(LONG) + 1) * WARPGROUP, 1)
    decoding_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_wgmma_plan plan,
                    const __grid_constant__ ffn_decoding_plan own) {
  extern __shared__ __align__(1024) char shared[];  // the swizzle's period
  const wgmma_memory memory = {shared, plan};
  const pipeline x_ring = {shared_address(memory.barriers()), plan.stages}, ring = weights_pipeline(memory, own);
  const int warp = warp_index();
  const bool grouped = !LONG && p.groups.experts;
  if (threadIdx.x < 2) prefetch_tensor_map(&own.staging.boxes[threadIdx.x]);
  if (threadIdx.x == 3 * WARP && !grouped)
    prefetch_tensor_map(p.m < plan.body.tile_tokens ? &plan.x.last : &plan.x.whole);
  ring.init(weight_warps(grouped) * WARP, ffn_decoding_warpgroups(LONG) * WARPGROUP);
  x_ring.init(grouped ? GATHER_THREADS : 1, 2 << own.half_shift >> 4);  // the warps of one phase
  fence_barrier_init();
  let_next_kernel_start(p.constant_weights && (!grouped || p.groups.settled));
  tiles_of<LONG>::make_list(p, memory, own);
  __syncthreads();

  if (warp < 4) {
    shrink_registers<64>();
    produce_for_decoding(p, memory, own, x_ring, tiles_of<LONG>(p, memory), warp);
  } else {
    grow_registers<LONG ? 216 : 104>();
    decoding_consumer<DTYPE, LONG>{p, memory, own, warp_rows(own, warp - 4).phase, ring, x_ring, {p, memory}}.run();
  }
}
