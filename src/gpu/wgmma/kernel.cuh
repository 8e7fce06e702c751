// Many tokens of a 16-bit type on Hopper. Bound by reading the weights up to about 256 tokens, then by the tensor
// cores.
//
// One persistent block per multiprocessor. Producer threads, for the weights and for x, fill a ring with boxes of
// 64 inputs through the copy engine, which also supplies zeros beyond the end of k. Consumer warpgroups multiply them.
// A tile's weight rows are two halves (see epilogue.cuh), and a thread holds the gate and up sums of the same outputs,
// so neither reaches memory.
//
// The instruction has one side of 64 and one that varies. `Consumer` decides which the tokens get: see wide.cuh
// and tall.cuh.
//
// Splits of k meet in the shared memory of a cluster, so they need no workspace, second launch or atomics. Only few
// outputs need more splits than that, and store them: see gpu/splits/. Where the last wave of tiles would leave most of
// the chip idle, the last columns form a tail of tiles with fewer tokens.
//
// Each sum adds its products in order of k; where k is split, a cluster's splits are then added in order, and stored
// ones as splits/kernel.cu says.
#pragma once

#include "gpu/device/next_weights.cuh"
#include "gpu/wgmma/loads.cuh"
#include "gpu/wgmma/rows_output.cuh"

constexpr int GATHER_THREADS = 3 * WARP;

// A stage is free once every consumer warp of both blocks of the pair has finished with it.
template <class Schedule>
DEVICE void release_stage(uint32_t empty, const Schedule &tiles) {
  const int lane = threadIdx.x % WARP;
  if (lane < tiles.pair) barrier_arrive_in_block(empty, tiles.pair_rank() + lane);
}

// The main loop. multiply(x, weights, accumulate) issues the instructions for 16 inputs. Its descriptors start
// `x_offset` and `weight_offset` bytes into the stage's two operands.
//
// The tile's `warpgroups` take its last steps one after another, so that each one's epilogue overlaps another's
// products.
template <bool X_TRANSPOSED, bool WEIGHT_TRANSPOSED, bool GROUPED, class Multiply>
DEVICE void multiply_tile(const wgmma_memory &memory, pipeline &ring, const wgmma_schedule<GROUPED> &tiles,
                          int warpgroup, int warpgroups, int x_offset, int weight_offset, Multiply multiply) {
  // From one 16 inputs to the next, in a descriptor's units of 16 bytes.
  constexpr int X_ADVANCE = X_TRANSPOSED ? LINE_BYTES : 2, WEIGHT_ADVANCE = WEIGHT_TRANSPOSED ? LINE_BYTES : 2;
  const int lead = memory.plan.lead, turn_step = lead && warpgroup ? tiles.end_step - lead : -1;
  uint32_t in_use = 0;
  ROLLED
  for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance()) {
    const uint64_t x = wgmma_descriptor(memory.x(ring.stage) + x_offset);
    const uint64_t weights = wgmma_descriptor(memory.weights(ring.stage) + weight_offset);
    if (step == turn_step) wait_for_turn(warpgroup);
    ring.wait_until_full();
    if (GROUPED) fence_after_others_copies();  // gathered tokens came by ordinary copies
    wgmma_begin();
    UNROLL
    for (int i = 0; i < FFN_TILE_DEPTH / 16; i++)
      multiply(x + i * X_ADVANCE, weights + i * WEIGHT_ADVANCE, i > 0 || step > tiles.first_step);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > tiles.first_step) release_stage(in_use, tiles);
    in_use = ring.empty();
  }
  if (lead && warpgroup + 1 < warpgroups) pass_turn(warpgroup);
  wgmma_wait<0>();
  release_stage(in_use, tiles);
}

// Sets up the barriers and finds the groups. Called by every thread. Without groups, it waits for no earlier kernel.
template <bool GROUPED>
DEVICE void prepare_block(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory &memory, pipeline ring) {
  if (threadIdx.x == 3 * WARP && !GROUPED)
    prefetch_tensor_map(p.m < plan.body.tile_tokens && !plan.layout.x_transposed ? &plan.x.last : &plan.x.whole);
  if (threadIdx.x < ffn_weight_count(&p) && GROUPED) prefetch_tensor_map(&plan.weight[threadIdx.x].whole);
  ring.init(1 + (GROUPED ? GATHER_THREADS : 1), 4 * plan.warpgroups * plan.pair);
  fence_barrier_init();
  if (plan.pair > 1)
    sync_cluster_relaxed();
  else
    __syncthreads();
  if (GROUPED || p.constant_weights) let_next_kernel_start(p.constant_weights && (!GROUPED || p.groups.settled));
  if (GROUPED) build_group_table(p, plan.pair * plan.body.tile_tokens, memory.table());
}

// The first warpgroup. Two warps load the weights and two x; with groups, one and three.
template <bool GROUPED>
DEVICE void produce(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory &memory, pipeline ring,
                    int warp) {
  const wgmma_schedule<GROUPED> tiles(p, plan, memory.table());
  if (warp < (GROUPED ? 1 : 2)) {
    const uint16_t sharers = plan.pair == 2 ? 3 << tiles.pair_rank() : 0;
    if (elect_one_lane())
      load_boxes(memory, ring, tiles, warp == 0, sharers, !GROUPED && !p.constant_weights,
                 [&](auto &tile) { return weight_boxes(p, memory, tile); });
    __syncwarp();
    if (!GROUPED && warp == 0) prefetch_next_weights(p, plan.next, 1, [](uint32_t) { return 0; });
    return;
  }
  if constexpr (GROUPED) {
    wait_for_earlier_kernels();
    gather_tokens<GATHER_THREADS, FFN_WGMMA_MAX_GROUP_TOKENS>(p, memory, ring, tiles, threadIdx.x - WARP);
  } else if (elect_one_lane()) {
    load_boxes(memory, ring, tiles, warp == 2, 0, true, [&](auto &tile) { return x_boxes(memory, tile); });
  }
}

// `tiles` has not been started.
template <class Consumer>
DEVICE void finish_splits(const ffn_product &p, const wgmma_memory &memory, wgmma_schedule<false> tiles) {
  constexpr consumers TEAM = {Consumer::WARPGROUPS * WARPGROUP};
  const ffn_wgmma_plan &plan = memory.plan;
  const int width = Consumer::width(plan), pitch = ffn_wgmma_sums_pitch(width, Consumer::IS_TALL);
  tiles.next();
  const sum_rows share = share_of_split({(float *)memory.base, pitch, tiles.tokens}, plan, tiles);
  prefetch_for_rows(p, plan, share.tokens, tiles.column, TEAM);
  add_splits(share, plan, tiles, TEAM);
  TEAM.sync();
  finish_rows<Consumer::TYPE, true>(p, plan, share, tiles.column, width / 2 / FFN_CHUNK_ELEMENTS, TEAM);
  wait_for_cluster();
}

// The other warpgroups. `warp` counts from their first.
template <class Consumer, bool GROUPED>
DEVICE void consume(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory &memory, pipeline ring,
                    int warp) {
  const wgmma_schedule<GROUPED> tiles(p, plan, memory.table());
  let_next_kernel_start(false);
  if (warp < 4 * plan.warpgroups + plan.rehearses) Consumer::run(p, plan, memory, ring, tiles, warp);
  __syncwarp();
  if constexpr (!GROUPED)
    if (plan.splits > 1) finish_splits<Consumer>(p, memory, {p, plan, memory.table()});
}

template <class Consumer, bool GROUPED>
static __global__ void __launch_bounds__((Consumer::WARPGROUPS + 1) * WARPGROUP, 1)
    wgmma_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_wgmma_plan plan) {
  extern __shared__ __align__(1024) char shared[];  // the swizzle's period
  const wgmma_memory memory = {shared, plan};
  const pipeline ring = {shared_address(memory.barriers()), plan.stages};
  const int warp = warp_index();
  prepare_block<GROUPED>(p, plan, memory, ring);

  // Each role makes its own schedule. One made here would spill, and a reload waits in line with the weights.
  if (warp < 4) {
    shrink_registers<GROUPED ? 56 : Consumer::WARPGROUPS == 2 ? 40 : 32>();
    produce<GROUPED>(p, plan, memory, ring, warp);
  } else {
    grow_registers<GROUPED ? 224 : Consumer::WARPGROUPS == 2 ? 232 : 160>();
    consume<Consumer, GROUPED>(p, plan, memory, ring, warp - 4);
  }
}
