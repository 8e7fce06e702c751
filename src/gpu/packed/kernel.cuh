// Quantised weights against 16-bit tokens, through mma.sync. Bound by reading the weights up to 16 tokens.
//
// A persistent block works through tiles. Producer warps fill a ring with a segment of each of a tile's rows, as they
// lie in the checkpoint, and the same segment of each token. Weights and x have separate producers, so constant weights
// fill the ring while the previous kernel still computes x.
//
// Consumer warps form teams, each of which has 16 rows of both halves. The warps of a team take turns along k, and at
// the end of a tile their sums are added in order of warp. One large team suits long rows and few tokens; more teams
// share the work of loading x. `Loop` decodes and multiplies: see few_tokens.cuh and any_tokens.cuh.
#pragma once

#include "gpu/device/held_x.cuh"
#include "gpu/device/next_weights.cuh"
#include "gpu/packed/consume.cuh"
#include "gpu/packed/produce.cuh"

// Called by the producers, while the consumers prefetch.
DEVICE void prepare_barriers(const ffn_product &p, const ffn_packed_plan &plan, pipeline ring, char *shared,
                             int producer) {
#if __CUDA_ARCH__ >= 900
  if (producer < 2 && plan.staging.box_bytes && elect_one_lane()) prefetch_tensor_map(&plan.staging.boxes[producer]);
#endif
  ring.init(FFN_PACKED_PRODUCERS * WARP, CONSUMER_THREADS, producer, FFN_PACKED_PRODUCERS);
  if (p.norm.is_present && threadIdx.x == FFN_PACKED_THREADS - 1) init_held_barrier(plan.held, shared);
#if __CUDA_ARCH__ >= 900
  fence_barrier_init();
#endif
}

template <class Loop>
static __global__ void __launch_bounds__(FFN_PACKED_THREADS, 1)
    packed_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_packed_plan plan) {
  extern __shared__ __align__(FFN_SWIZZLE_PERIOD) char shared[];
  const pipeline ring = {shared_address(shared), plan.stages};
  const uint32_t stages = shared_address(shared + plan.ring_offset);
  const int warp = warp_index(), producer = warp - FFN_PACKED_CONSUMERS;
  if (producer >= 0)
    prepare_barriers(p, plan, ring, shared, producer);
  else if (plan.starts_quickly)
    prefetch_head(p, plan, shared_address(shared) + plan.unread_offset);
  const tile_list tiles(p, *(ffn_listed_groups *)(shared + plan.groups_offset), p.groups.experts, plan.tokens,
                        plan.token_tiles, plan.tiles);

  let_next_kernel_start(p.constant_weights);
  if constexpr (Loop::HAS_FEW_TOKENS)
    if (producer < 0 && p.norm.is_present) begin_norm(p, plan.held, shared, Loop::TYPE);
  if (producer < 0)
    consume<Loop>(p, plan, tiles, ring, stages, shared, warp);
  else
    produce<Loop::HAS_FEW_TOKENS>(p, plan, tiles, ring, stages, producer);
  if (producer == CODES_PRODUCER)
    prefetch_next_weights(p, plan.next, tiles.units(), [&](uint32_t unit) { return tiles.expert_of_unit(unit); });
  wait_for_copies<0>();
  wait_for_earlier_kernels();  // even with no tile, or this kernel could end before them
}
