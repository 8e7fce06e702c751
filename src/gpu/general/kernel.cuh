// Native weights that the other tensor-core kernels cannot take: float32 and mixed types, lines at any address, and few
// outputs with a long k. Bound by copying them in chunks, or with float32 by the tensor cores.
//
// A persistent block works through tiles, each with one split of k. Producer warps fill a ring with the operands as
// they lie (see panels.cuh). A consumer warp multiplies 16 rows of each half by up to 64 tokens, and adds its products
// in order of k. Warps that share rows and tokens take turns along k, and are added in order. A second kernel adds the
// splits.
//
// `Multiplier` takes a warp's share of a stage: see sm80.cu and sm90.cu.
#pragma once

#include "gpu/general/output.cuh"
#include "gpu/general/panels.cuh"

using warp_views = lane_view[FFN_PANELS];

// What a warp needs to multiply its share of a stage.
struct warp_work {
  const ffn_product &p;
  const ffn_general_plan &plan;
  const warp_views &views;
  uint32_t stage, own_memory;  // the second is the consumers'
  int inputs;                  // in the stage
  int turn, tokens;
};

// The total of a warp's earlier runs, which keeps a long float32 sum within its bound.
struct earlier_runs {
  static constexpr int COUNT = sizeof(warp_sums) / sizeof(float);
  float totals[COUNT];
  bool exist = false;

  // An index that the compiler cannot know keeps them out of the registers.
  __device__ float *totals_in_memory() { return totals + known_from_here(0); }

  __device__ __forceinline__ void add_to(warp_sums &sums) {
    if (!exist) return;
    const float *in_memory = totals_in_memory();
    UNROLL
    for (int i = 0; i < COUNT; i++) (&sums[0][0][0])[i] += in_memory[i];
  }

  __device__ __forceinline__ void take(warp_sums &sums) {
    add_to(sums);
    float *in_memory = totals_in_memory();
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      in_memory[i] = (&sums[0][0][0])[i];
      (&sums[0][0][0])[i] = 0;
    }
    exist = true;
  }
};

DEVICE uint32_t stage_of(const ffn_general_plan &plan, const char *shared, const pipeline &ring) {
  return shared_address(shared) + FFN_GENERAL_RING_OFFSET + ring.stage * plan.stage_bytes;
}

DEVICE void produce(const ffn_product &p, const ffn_general_plan &plan, const tile_list &tiles, pipeline ring,
                    const char *shared) {
  for_each_tile(p, plan, tiles, [&](const general_tile &tile) INLINED {
    const auto panel = [&](int which) { return panel_of(p, plan, tile, which); };
    const quick_copier copiers[] = {{panel(0), plan.depth}, {panel(1), plan.depth}, {panel(FFN_X_PANEL), plan.depth}};
    ROLLED
    for (int first = tile.begin; first < tile.end; first += plan.depth, ring.advance()) {
      const uint32_t stage = stage_of(plan, shared, ring);
      const bool is_inside = first >= plan.safe_from && first + plan.depth <= min(tile.end, plan.safe_until);
      const int careful_from = !is_inside ? 0 : p.groups.experts ? FFN_X_PANEL : FFN_PANELS;
      ring.wait_until_empty();
      UNROLL
      for (int which = 0; which < FFN_PANELS; which++)
        if (which < careful_from) copiers[which].copy(plan.panels[which], stage, first);
      ROLLED
      for (int which = careful_from; which < FFN_PANELS; which++) {
        const bool gathers = which == FFN_X_PANEL && p.groups.experts;
        panel(which).copy_with_care(stage, first, min(tile.end - first, plan.depth), plan.depth,
                                    [&](int line) { return gathers ? (int)tile.tokens.x_row(p, line) : line; });
      }
      barrier_arrive_after_copies(ring.full());
    }
  });
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}

// `warp` counts from the first consumer.
template <class Multiplier>
DEVICE void consume(const ffn_product &p, const ffn_general_plan &plan, const tile_list &tiles, pipeline ring,
                    char *shared, int warp) {
  const warp_place own(plan, warp);
  const int first_token = own.token + (Multiplier::IN_WARPGROUPS ? own.row : 0);  // a warpgroup shares the reading of x
  const int run_inputs = FFN_GENERAL_RUN_STEPS * FFN_GENERAL_STEP * plan.input_warps;
  warp_views views;
  int32_t viewed_expert = -1;
  for_each_tile(p, plan, tiles, [&](const general_tile &tile) INLINED {
    UNROLL
    for (int which = 0; which < FFN_PANELS && tile.tokens.expert != viewed_expert; which++)
      views[which] = {plan.panels[which], tile.tokens.expert, which == FFN_X_PANEL ? first_token : own.row,
                      plan.pairs_apart};
    viewed_expert = tile.tokens.expert;
    if (plan.splits == 1 && ffn_has_addend(&p)) general_output(p, plan, tile).prefetch_biases();
    const int tokens = min(tile.tokens.count - own.token, plan.warp_tokens);
    warp_sums sums = {};
    earlier_runs earlier;
    ROLLED
    for (int done = 0; done < tile.end - tile.begin; done += plan.depth, ring.advance()) {
      if (Multiplier::IN_PLANES && done > 0 && (done & (run_inputs - 1)) == 0) earlier.take(sums);
      ring.wait_until_full();
      const uint32_t stage = known_from_here(stage_of(plan, shared, ring));
      const int inputs = min(tile.end - tile.begin - done, plan.depth);
      if (tokens > 0)
        Multiplier::multiply({p, plan, views, stage, shared_address(shared), inputs, own.input, tokens}, sums);
      barrier_arrive(ring.empty());
    }
    if (Multiplier::IN_PLANES) earlier.add_to(sums);
    general_output(p, plan, tile).finish(sums, own, (float *)shared);
    if (Multiplier::IN_WARPGROUPS) sync_some_threads(CONSUMER_THREADS);  // their x takes the same memory
  });
}

template <class Multiplier>
static __global__ void __launch_bounds__(FFN_GENERAL_THREADS, 1)
    general(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_general_plan plan) {
  extern __shared__ __align__(1024) char shared[];  // the swizzle's period
  const pipeline ring = {shared_address(shared) + FFN_GENERAL_CONSUMER_BYTES, plan.stages};
  ring.init(FFN_GENERAL_PRODUCERS, CONSUMER_THREADS);
  const tile_list tiles(p, *(ffn_listed_groups *)(shared + FFN_GENERAL_GROUPS_OFFSET), p.groups.experts,
                        plan.token_warps * plan.warp_tokens, plan.token_tiles, plan.tiles * plan.splits);
  let_next_kernel_start(false);

  const int warp = warp_index() - FFN_GENERAL_PRODUCERS / WARP;
  if (warp < 0) {
    Multiplier::begin_producing();
    produce(p, plan, tiles, ring, shared);
  } else {
    Multiplier::begin_consuming();
    consume<Multiplier>(p, plan, tiles, ring, shared, warp);
  }
}
