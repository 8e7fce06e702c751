// FP8 weights by an x in E4M3, on Hopper's FP8 tensor cores. Bound by reading the weights up to about 200 tokens, then
// by the tensor cores.
//
// It has the wgmma kernel's schedule, ring, pairs and splits. A stage is one run of 128 inputs, with its scales. A tile
// is up to 128 tokens by two halves of 128 weight rows, so a gated tile's results are a whole run of the next product,
// and can leave as E4M3. Without a gate a tile may have just one half, which gives a small layer more tiles.
//
// The tensor cores sum only one run of one half at a time. That is scaled and added to a float32 total, while the other
// warpgroup has the tensor cores. Runs are added in order of k; where k is split, the splits are then added in order.
#include "gpu/device/next_weights.cuh"
#include "gpu/fp8/output.cuh"

DEVICE void scale_and_add_biases(half_sums (&sums)[2], const ffn_fp8_factors *factors) {
  const float4 *pairs = (const float4 *)factors->columns + threadIdx.x % 4;
  UNROLL
  for (int octet = 0; octet < 2 * HALF_OCTETS; octet++) {
    const float4 pair = pairs[4 * octet];
    float *own = &sums[octet / HALF_OCTETS][octet % HALF_OCTETS * 4];
    UNROLL
    for (int i = 0; i < 4; i++) own[i] = i % 2 ? fmaf(own[i], pair.z, pair.w) : fmaf(own[i], pair.x, pair.y);
  }
}

// Adds one stage to the sums. Calls done() as soon as the tensor cores have read it.
template <int HALVES, class Done>
DEVICE void multiply_stage(half_sums (&sums)[2], const wgmma_memory &memory, int stage, int warp, int lane, Done done) {
  constexpr int DEPTH = 32, HALF_BYTES = FFN_FP8_HALF * LINE_BYTES;  // a descriptor counts chunks
  const ffn_fp8_factors *factors = factors_of(memory, stage);
  const uint64_t weights = wgmma_descriptor(memory.weights(stage));
  const uint64_t x = wgmma_descriptor(memory.x(stage) + warp / 4 * SQUARE_BYTES);
  UNROLL
  for (int half = 0; half < HALVES; half++) {
    half_sums run;
    wgmma_begin();
    UNROLL
    for (int i = 0; i < FFN_E4M3_RUN; i += DEPTH)
      wgmma_e4m3(run, x + i / FFN_CHUNK_BYTES, weights + (half * HALF_BYTES + i) / FFN_CHUNK_BYTES, i > 0);
    wgmma_commit();
    float scales[4];  // [quarter][token]
    UNROLL
    for (int i = 0; i < 4; i++)
      scales[i] = factors->weights[2 * half + i / 2] * factors->x[16 * warp + lane / 4 + i % 2 * 8];
    pin_registers(scales);
    wgmma_wait<0>();
    pin_registers(run);
    if (half == HALVES - 1) done();
    UNROLL
    for (int i = 0; i < HALF_SUMS; i++)
      sums[half][i] = fmaf(run[i], scales[i / (HALF_SUMS / 2) * 2 + i / 2 % 2], sums[half][i]);
    pin_registers(sums[half]);
  }
}

// Every lane has read factors, and says so itself. The other block of a pair waits only for the weights.
template <bool GROUPED>
DEVICE void release_run(const pipeline &ring, const wgmma_schedule<GROUPED> &tiles, int lane) {
  barrier_arrive(ring.empty());
  if (lane == 0 && tiles.pair == 2) barrier_arrive_in_block(ring.empty(), tiles.pair_rank() + 1 - tiles.member);
}

// A warpgroup with no tokens leaves the tensor cores to the other.
template <bool GROUPED>
DEVICE void skip_runs(pipeline &ring, const wgmma_schedule<GROUPED> &tiles) {
  for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance()) {
    ring.wait_until_full();
    release_run(ring, tiles, threadIdx.x % WARP);
  }
}

// The last stage is held until its columns have been read.
template <int HALVES, bool GROUPED>
DEVICE void multiply_runs(half_sums (&sums)[2], const ffn_fp8_plan &plan, const wgmma_memory &memory, pipeline &ring,
                          const wgmma_schedule<GROUPED> &tiles, int warp) {
  const int lane = kept_in_register(threadIdx.x % WARP);
  ROLLED
  for (int steps_left = tiles.end_step - tiles.first_step - 1;; steps_left--, ring.advance()) {
    ring.wait_until_full();
    if (GROUPED) fence_after_others_copies();  // gathered tokens came by ordinary copies
    multiply_stage<HALVES>(sums, memory, ring.stage, warp, lane, [&] {
      if (steps_left > 0) release_run(ring, tiles, lane);
    });
    if (steps_left == 0) break;
  }
  if (plan.has_columns) scale_and_add_biases(sums, factors_of(memory, ring.stage));
  release_run(ring, tiles, lane);
  ring.advance();
}

// `warp` counts from the first consumer.
//
// The first epilogue waits for its own code, which queues behind the weights, for longer than the ring lasts. So with
// groups, whose small tiles leave the second warpgroup idle, a warp of that rehearses it on no tokens.
template <bool GROUPED>
DEVICE void consume_tiles(const ffn_product &p, const ffn_fp8_plan &plan, const wgmma_memory &memory, pipeline ring,
                          int warp) {
  wgmma_schedule<GROUPED> tiles(p, plan.tiles, memory.table());
  tiles.tokens = {};
  tiles.column = 0;
  for (bool rehearses = GROUPED && warp == 4; rehearses || tiles.next(); rehearses = false) {
    wait_for_earlier_kernels();
    const int tokens = tiles.tokens.count - 16 * warp, own_token = threadIdx.x % 16;
    const uint32_t own_row = own_token < tokens ? (uint32_t)tiles.tokens.out_row(16 * warp + own_token) : 0;
    if (p.residual.data && own_token < tokens) prefetch_residual(p, plan, own_row, tiles.column);
    half_sums sums[2] = {};
    const bool has_tokens = __any_sync(~0U, warp / 4 * FFN_WGMMA_ROWS < tiles.tokens.count);  // known to be uniform
    if (has_tokens && !GROUPED && plan.halves == 1)
      multiply_runs<1>(sums, plan, memory, ring, tiles, warp);
    else if (has_tokens)
      multiply_runs<2>(sums, plan, memory, ring, tiles, warp);
    else if (!rehearses && warp < 4 * plan.tiles.warpgroups)
      skip_runs(ring, tiles);
    if constexpr (!GROUPED)
      if (plan.tiles.splits > 1) return finish_splits(p, plan, memory, tiles, sums, warp);
    char *staging = (char *)factors_of(memory, plan.tiles.stages) + warp * FFN_FP8_STAGING;
    if (tokens > 0 || rehearses) warp_output{p, staging, tokens, own_row}.finish(plan, sums, tiles.column);
  }
}

// The first warpgroup. In a dense product two warps load the weights; with groups, two gather x.
template <bool GROUPED>
DEVICE void produce_tiles(const ffn_product &p, const ffn_fp8_plan &plan, const wgmma_memory &memory, pipeline ring,
                          int warp) {
  // Each role makes its own schedule, or all would share the spills of one.
  const auto tiles = [&] { return wgmma_schedule<GROUPED>(p, plan.tiles, memory.table()); };
  if (warp == 0) {
    load_factors(p, plan, memory, ring, tiles());
  } else if (warp < (GROUPED ? 2 : 3)) {
    const uint16_t sharers = plan.tiles.pair == 2 ? 3 << tiles().pair_rank() : 0;
    if (elect_one_lane())
      load_boxes(memory, ring, tiles(), warp == 1, sharers, false,
                 [&](auto &tile) { return weight_boxes(p, memory, tile); });
    __syncwarp();
    if (!GROUPED && warp == 1) prefetch_next_weights(p, plan.tiles.next, 1, [](uint32_t) { return 0; });
  } else if constexpr (GROUPED) {
    wait_for_earlier_kernels();
    gather_x(p, memory, ring, tiles(), threadIdx.x - 2 * WARP);
  } else if (elect_one_lane()) {
    load_x(p, memory, ring, tiles());
  }
  __syncwarp();
}

template <bool GROUPED>
static __global__ void __launch_bounds__(FFN_FP8_THREADS, 1)
    fp8_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_fp8_plan plan) {
  extern __shared__ __align__(1024) char shared[];  // the swizzle's period
  const wgmma_memory memory = {shared, plan.tiles};
  const pipeline ring = {shared_address(memory.barriers()), plan.tiles.stages};
  const int warp = warp_index();
  ring.init(WARP + 1 + (GROUPED ? FP8_GATHER_THREADS : 1), 4 * plan.tiles.warpgroups * (WARP + plan.tiles.pair - 1));
  fence_barrier_init();
  if (plan.tiles.pair > 1)
    sync_cluster_relaxed();
  else
    __syncthreads();
  let_next_kernel_start(p.constant_weights && (!GROUPED || p.groups.settled));
  if (GROUPED) build_group_table(p, plan.tiles.pair * plan.tiles.body.tile_tokens, memory.table());

  if (warp < 4) {
    shrink_registers<56>();
    produce_tiles<GROUPED>(p, plan, memory, ring, warp);
  } else {
    grow_registers<224>();
    consume_tiles<GROUPED>(p, plan, memory, ring, warp - 4);
  }
}

const void *ffn_fp8_kernel(bool grouped) { return (const void *)(grouped ? fp8_kernel<true> : fp8_kernel<false>); }
