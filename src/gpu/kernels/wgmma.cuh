// Many tokens of a 16-bit type on Hopper. Bound by reading the weights up to about 256 tokens, then by the tensor
// cores.
//
// One persistent block per multiprocessor. Producer threads, for the weights and for x, fill a ring with boxes of
// 64 inputs through the copy engine, which also supplies zeros beyond the end of k. Up to three consumer warpgroups
// each multiply 64 tokens by the tile's WIDTH weight rows. Those are two halves (see epilogue.cuh), so a thread holds
// the gate and up sums of the same outputs and neither reaches memory.
//
// Each sum adds its products in order of k; where k is split, the splits are then added in order.
#pragma once

#include "gpu/kernels/wgmma_epilogue.cuh"
#include "gpu/kernels/wgmma_schedule.cuh"
#include "gpu/pipeline.cuh"

constexpr int LINE_BYTES = 2 * FFN_TILE_DEPTH, SQUARE_BYTES = 64 * LINE_BYTES;

// Shared memory is the ring, each stage x and then weights; the warps' staging; and the barriers.
template <int WIDTH>
struct wgmma_memory {
  char *base;
  int x_bytes, stage_bytes, staging_offset, barrier_offset;

  __device__ wgmma_memory(char *shared, const ffn_wgmma_plan &plan)
      : base(shared + -shared_address(shared) % 1024),  // the swizzle's period
        x_bytes(plan.warpgroups * SQUARE_BYTES),
        stage_bytes(x_bytes + WIDTH * LINE_BYTES),
        staging_offset(plan.stages * stage_bytes),
        barrier_offset(staging_offset + (plan.splits > 1 ? 0 : 4 * plan.warpgroups * FFN_WGMMA_WARP_STAGING)) {}

  __device__ uint32_t stage(int index) const { return shared_address(base) + index * stage_bytes; }
};

// Brings one operand, in one part or, for gate and up, two. A part is one box, or squares of 64 if it is transposed.
// Rows that do not exist are left out, because the copy engine is slow at supplying zeros; their sums are dropped
// anyway.
//
// Where a pair shares the weights, its two blocks take turns at the boxes. One thread cannot issue narrow stages as
// fast as they are used, so two take turns at the stages.
template <int WIDTH, bool LOADS_X>
DEVICE void produce(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory<WIDTH> &memory, pipeline ring,
                    dense_schedule tiles, bool has_turn) {
  const bool transposed = LOADS_X ? plan.layout.x_transposed : plan.layout.weight_transposed;
  const bool shared = !LOADS_X && plan.pair == 2;
  const int parts = !LOADS_X && p.gated && !plan.layout.interleaved ? 2 : 1;
  const int rows_per_output = plan.layout.interleaved ? 2 : 1;
  const int part_rows = LOADS_X ? plan.warpgroups * FFN_WGMMA_ROWS : WIDTH / parts;
  const uint16_t blocks = shared ? 3 << tiles.pair_rank() : 0;

  while (tiles.next()) {
    const int first_row = LOADS_X ? tiles.token : rows_per_output * tiles.column;
    const int existing = max(min((int)(LOADS_X ? p.m : rows_per_output * p.n) - first_row, part_rows), 0);
    const int rows = transposed ? (existing + 63) / 64 * 64 : existing, box_rows = transposed ? 64 : rows;
    const ffn_operand_maps *maps = LOADS_X ? &plan.x : plan.weight;

    for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance(), has_turn = !has_turn) {
      if (!has_turn) continue;
      ring.wait_until_empty();
      barrier_arrive_expecting(ring.full(), parts * rows * LINE_BYTES);
      int turn = step + tiles.member;
      ROLLED
      for (int part = 0; part < parts; part++) {
        ROLLED
        for (int offset = 0; offset < rows; offset += box_rows, turn++) {
          const CUtensorMap *map = transposed || rows == part_rows ? &maps[part].whole : &maps[part].last;
          const int row = first_row + offset, input = step * FFN_TILE_DEPTH;
          const int inner = transposed ? row : input, outer = transposed ? input : row;
          const uint32_t target =
              memory.stage(ring.stage) + (LOADS_X ? 0 : memory.x_bytes) + (part * part_rows + offset) * LINE_BYTES;
          if (!shared || turn % 2)
            load_box(target, map, inner, outer, ring.full(), blocks, !LOADS_X && plan.weights_read_once);
        }
      }
    }
  }
}

// A stage is free once every consumer warp of both blocks of the pair has finished with it.
DEVICE void release_stage(uint32_t empty, const dense_schedule &tiles) {
  const int lane = threadIdx.x % WARP;
  if (lane < tiles.pair) barrier_arrive_in_block(empty, tiles.pair_rank() + lane);
}

template <ffn_dtype DTYPE, int WIDTH, bool X_TRANSPOSED, bool WEIGHT_TRANSPOSED>
DEVICE void multiply_tile(float (&sums)[WIDTH / 2], const wgmma_memory<WIDTH> &memory, pipeline &ring,
                          const dense_schedule &tiles, int warpgroup) {
  // From one 16 inputs to the next, in a descriptor's units of 16 bytes.
  constexpr int X_ADVANCE = X_TRANSPOSED ? LINE_BYTES : 2, WEIGHT_ADVANCE = WEIGHT_TRANSPOSED ? LINE_BYTES : 2;
  uint32_t in_use = 0;
  ROLLED
  for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance()) {
    const uint64_t x = wgmma_descriptor(memory.stage(ring.stage) + warpgroup * SQUARE_BYTES);
    const uint64_t weights = wgmma_descriptor(memory.stage(ring.stage) + memory.x_bytes);
    ring.wait_until_full();
    wgmma_begin();
    UNROLL
    for (int i = 0; i < FFN_TILE_DEPTH / 16; i++)
      wgmma<DTYPE, WIDTH, X_TRANSPOSED, WEIGHT_TRANSPOSED>(sums, x + i * X_ADVANCE, weights + i * WEIGHT_ADVANCE,
                                                           i > 0 || step > tiles.first_step);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > tiles.first_step) release_stage(in_use, tiles);
    in_use = ring.empty();
  }
  wgmma_wait<0>();
  pin_registers(sums);
  release_stage(in_use, tiles);
}

// A warpgroup with no tokens leaves the tensor cores to the other.
DEVICE void skip_tile(pipeline &ring, const dense_schedule &tiles) {
  for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance()) {
    ring.wait_until_full();
    __syncwarp();
    release_stage(ring.empty(), tiles);
  }
}

template <ffn_dtype DTYPE, int WIDTH>
DEVICE void consume(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory<WIDTH> &memory, pipeline ring,
                    dense_schedule tiles, int warp) {
  const int warpgroup = warp / 4, threads = plan.warpgroups * WARPGROUP;
  const ffn_tile_layout layout = plan.layout;
  char *staging = memory.base + memory.staging_offset + warp * FFN_WGMMA_WARP_STAGING;
  uint32_t buffer = 0;

  while (tiles.next()) {
    float sums[WIDTH / 2];
    constexpr bool CAN_TRANSPOSE = WIDTH % 64 == 0;
    if (tiles.token + warpgroup * FFN_WGMMA_ROWS >= p.m)
      skip_tile(ring, tiles);
    else if (CAN_TRANSPOSE && layout.weight_transposed && layout.x_transposed)
      multiply_tile<DTYPE, WIDTH, true, CAN_TRANSPOSE>(sums, memory, ring, tiles, warpgroup);
    else if (CAN_TRANSPOSE && layout.weight_transposed)
      multiply_tile<DTYPE, WIDTH, false, CAN_TRANSPOSE>(sums, memory, ring, tiles, warpgroup);
    else if (layout.x_transposed)
      multiply_tile<DTYPE, WIDTH, true, false>(sums, memory, ring, tiles, warpgroup);
    else
      multiply_tile<DTYPE, WIDTH, false, false>(sums, memory, ring, tiles, warpgroup);

    const int token = tiles.token + 16 * warp;
    if (plan.splits > 1) {
      sync_some_threads(threads);
      if (token < p.m)
        publish_split<WIDTH>(layout.interleaved, sums,
                             (float *)memory.base + 16 * warp * (WIDTH + FFN_WGMMA_SUMS_PADDING));
      return;
    }
    if (token >= p.m) continue;
    const auto store = [&](auto function) {
      store_boxes<DTYPE, WIDTH, decltype(function)::value>(p, &plan.out, sums, token, tiles.column,
                                                           shared_address(staging), buffer);
    };
    if (!plan.stores_boxes)
      finish_by_warp<WIDTH>(p, layout.interleaved, sums, token, tiles.column, (float *)staging);
    else if (!p.gated)
      store(constant<NO_GATE>());
    else if (p.gate.function == FFN_SILU)
      store(constant<FFN_SILU>());
    else if (p.gate.function == FFN_GELU_TANH)
      store(constant<FFN_GELU_TANH>());
    else if (p.gate.function == FFN_GELU)
      store(constant<FFN_GELU>());
    else
      store(constant<FFN_RELU>());
  }
  if (elect_one_lane()) wait_for_stores_to_read<0>();
}

template <ffn_dtype DTYPE, int WIDTH>
static __global__ void __launch_bounds__(ffn_wgmma_threads(WIDTH), 1)
    wgmma_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_wgmma_plan plan) {
  constexpr int CONSUMERS = ffn_wgmma_max_warpgroups(WIDTH);
  extern __shared__ char shared[];
  const wgmma_memory<WIDTH> memory(shared, plan);
  const pipeline ring = {shared_address(memory.base + memory.barrier_offset), plan.stages};
  dense_schedule tiles(p, plan, WIDTH);
  const int warp = warp_index();
  const bool clustered = tiles.pair * plan.splits > 1;

  if (threadIdx.x == 3 * WARP)
    prefetch_tensor_map(p.m < plan.warpgroups * FFN_WGMMA_ROWS && !plan.layout.x_transposed ? &plan.x.last
                                                                                            : &plan.x.whole);
  ring.init(2, 4 * plan.warpgroups * tiles.pair);
  fence_barrier_init();
  if (tiles.pair > 1)
    sync_cluster();
  else
    __syncthreads();
  let_next_kernel_start(p.constant_weights);
  if (warp >= 2) wait_for_earlier_kernels();

  if (warp < 4) {
    shrink_registers<CONSUMERS == 2 ? 40 : 32>();
    if (elect_one_lane()) {
      if (warp < 2)
        produce<WIDTH, false>(p, plan, memory, ring, tiles, warp == 0);
      else
        produce<WIDTH, true>(p, plan, memory, ring, tiles, warp == 2);
    }
    __syncwarp();
    if (plan.splits > 1) sync_cluster();
  } else {
    grow_registers<CONSUMERS == 2 ? 232 : 160>();
    if (warp - 4 < 4 * plan.warpgroups) consume<DTYPE, WIDTH>(p, plan, memory, ring, tiles, warp - 4);
    __syncwarp();
    if (plan.splits > 1) {
      sync_cluster();
      tiles.next();
      const int tokens = min(plan.warpgroups * FFN_WGMMA_ROWS, (int)p.m - tiles.token);
      if (tokens > 0)
        finish_splits<WIDTH>(p, memory.stage(0), tiles.token, tokens, tiles.column, tiles.split, plan.splits,
                             tiles.member, tiles.pair, threadIdx.x - WARPGROUP, CONSUMERS * WARPGROUP);
    }
  }
  if (clustered) sync_cluster();  // no block leaves while another may still reach into its shared memory
}

template <ffn_dtype DTYPE, int WIDTH = FFN_WGMMA_MAX_WIDTH>
static const void *wgmma_instance(int width) {
  if constexpr (WIDTH > FFN_WGMMA_WIDTH_STEP)
    if (width < WIDTH) return wgmma_instance<DTYPE, WIDTH - FFN_WGMMA_WIDTH_STEP>(width);
  return (const void *)wgmma_kernel<DTYPE, WIDTH>;
}
