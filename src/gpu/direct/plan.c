#include "gpu/direct/plan.h"

#include "gpu/direct/parameters.h"
#include "gpu/runtime/launch.h"
#include "gpu/splits/plan.h"

enum {
  RESIDENT_WARPS = 16,           // on a multiprocessor
  SCHEDULERS = 4,                // of a multiprocessor, each with registers of its own
  WARPS_IN_A_CLUSTER_BLOCK = 8,  // with more, too few clusters would fit the GPU at once
  FEWEST_TURNS_TO_SPLIT = 48,
  FEWEST_WARPS = 4,  // for a tile with turns enough; fewer would leave a last wave nearly idle
  TILE_WARPS = FFN_DIRECT_TILE * FFN_DIRECT_TILE / 32,  // which have a thread for each output

  // Limits of where it wins. Work counts turns, and a tile's start and end as some more.
  TILE_WORK = 4,
  TINY_WORK = 150,        // of operands that a kernel with a ring would take
  FEW_TOKENS_WORK = 900,  // with a short k
  RAGGED_WORK = 1800,
  WORK_IN_PLANES = 6000,
  SMALL_WORK = 13000,  // beside the general kernel
  NARROW_N = 128,      // up to which SMALL_WORK is doubled, in 16 bits
  LONGEST_K = 32768,   // for few tiles, which the general kernel can split further
  FEW_TILES = 160,     // for which it wins with any k, if the general kernel has no workspace
  LONGEST_BEST_K = 10240,
  FEW_OUTPUTS = 24,
  SHORT_K = 256,          // which fills too little of a ring's stage
  FEW_COLUMN_TOKENS = 8,  // for which it reads short columns faster than the general kernel
  SHORT_COLUMNS = 512,
  LONGEST_ALIGNED_COLUMNS = 128,  // beyond which the kernels with tiles read them faster
  MOST_BYTES = 40 << 20,          // of weights; the general kernel has more loads under way
  MOST_PREFETCHED_BYTES = 24 << 20,
};

_Static_assert(WARPS_IN_A_CLUSTER_BLOCK == TILE_WARPS && WARPS_IN_A_CLUSTER_BLOCK >= (int)FFN_DIRECT_MOST_SPLITS,
               "see gather_splits");

static bool accepts(const ffn_product *p) {
  if (p->batch_invariant || p->groups.experts || ffn_max(ffn_max(p->m, p->n), p->k) > FFN_MAX_TILED_SIZE) return false;
  return p->k > 0 && (ffn_suits_tensor_cores(p) || ffn_suits_planes(p));
}

static int64_t count_tiles(const ffn_product *p) {
  return ffn_ceil_div(p->m, FFN_DIRECT_TILE) * ffn_ceil_div(p->n, FFN_DIRECT_TILE);
}

static int count_turns(const ffn_product *p) { return (int)ffn_ceil_div(p->k, FFN_DIRECT_TURN); }

static bool has_work_up_to(const ffn_product *p, int most) {
  return count_tiles(p) <= most / (count_turns(p) + TILE_WORK) && p->k <= LONGEST_K;
}

bool ffn_direct_is_best(const ffn_product *p) {
  if (!accepts(p)) return false;
  if (p->weight[0].column_stride != 1 && ffn_lies_in_chunks(p) && p->k > LONGEST_ALIGNED_COLUMNS) return false;
  const bool has_few_tokens = p->m <= FFN_DIRECT_TILE;
  if (has_few_tokens && p->k <= SHORT_K) {
    const bool has_ragged_rows = p->weight[0].column_stride == 1 && !ffn_lies_in_chunks(p);
    return !p->norm.is_present && (has_ragged_rows || has_work_up_to(p, FEW_TOKENS_WORK));
  }
  if (ffn_suits_planes(p))
    return count_turns(p) >= FEWEST_TURNS_TO_SPLIT && p->k <= LONGEST_BEST_K && has_work_up_to(p, WORK_IN_PLANES);
  if (has_few_tokens && (p->norm.is_present || p->n > FEW_OUTPUTS || p->k > LONGEST_BEST_K)) return false;
  return has_work_up_to(p, (p->n | p->k) % FFN_CHUNK_ELEMENTS ? RAGGED_WORK : TINY_WORK);
}

bool ffn_direct_is_better(const ffn_product *p) {
  const bool has_few_tokens =
      p->weight[0].column_stride == 1 ? p->m <= FFN_DIRECT_TILE : p->m <= FEW_COLUMN_TOKENS && p->k <= SHORT_COLUMNS;
  const bool reads_weights_once = has_few_tokens && ffn_weight_bytes(p) <= MOST_BYTES;
  const bool general_would_idle = count_tiles(p) <= FEW_TILES && !ffn_split_workspace_bytes(p);
  const int most = p->n <= NARROW_N && ffn_suits_tensor_cores(p) ? 2 * SMALL_WORK : SMALL_WORK;
  return accepts(p) && (reads_weights_once || general_would_idle || has_work_up_to(p, most));
}

static bool starts_on_chunks(const void *data, ffn_dtype dtype, int64_t row_stride) {
  return ((uintptr_t)data | (uintptr_t)(row_stride * ffn_dtype_bytes(dtype))) % FFN_CHUNK_BYTES == 0;
}

static void plan_wide_turns(const ffn_product *p, ffn_direct_plan *plan) {
  bool dense = p->x.column_stride == 1, aligned = starts_on_chunks(p->x.data, p->x_dtype, p->x.row_stride);
  for (const ffn_weight_view *w = p->weight; w <= ffn_last_weight(p); w++) {
    dense &= w->column_stride == 1;
    aligned &= starts_on_chunks(w->data, ffn_native_dtype(w->format), w->row_stride);
  }
  const int64_t end = (p->k - (aligned ? 0 : FFN_CHUNK_ELEMENTS)) / FFN_DIRECT_TURN;
  plan->first_wide_turn = !aligned;
  plan->wide_turns = dense ? (int)ffn_max(end - plan->first_wide_turn, 0) : 0;
}

// For each tile, in one wave. A block cannot straddle multiprocessors.
static int64_t warps_that_fit(const ffn_context *context, int64_t tiles) {
  const int64_t multiprocessors = ffn_gpu_multiprocessors(context);
  if (tiles <= multiprocessors) return RESIDENT_WARPS * multiprocessors / tiles;
  const int64_t warps = RESIDENT_WARPS / ffn_ceil_div(tiles, multiprocessors);
  return warps > SCHEDULERS ? warps / SCHEDULERS * SCHEDULERS : warps;
}

static void share_turns(int largest_cluster, int64_t tile_warps, ffn_direct_plan *plan) {
  const int warps = (int)ffn_min(tile_warps, plan->turns);
  const int most = (int)ffn_min(largest_cluster, FFN_DIRECT_MOST_SPLITS);
  const bool splits = most > 2 && plan->turns >= FEWEST_TURNS_TO_SPLIT && warps >= 2 * FFN_DIRECT_MOST_WARPS;
  plan->warps = splits ? WARPS_IN_A_CLUSTER_BLOCK : (int)ffn_min(warps, FFN_DIRECT_MOST_WARPS);
  plan->splits = 1;
  while (splits && plan->splits < most && 2 * plan->splits * plan->warps <= warps) plan->splits *= 2;
}

ffn_status ffn_run_direct(const ffn_context *context, const char *name, const ffn_product *product) {
  const int64_t tiles = count_tiles(product), room = warps_that_fit(context, tiles);
  ffn_direct_plan plan = {.turns = count_turns(product),
                          .token_tiles = (uint32_t)ffn_ceil_div(product->m, FFN_DIRECT_TILE)};
  const int64_t tile_warps = ffn_max(room, ffn_min(ffn_ceil_div(plan.turns, TILE_WORK), FEWEST_WARPS));
  const void *kernel = ffn_direct_kernel(ffn_suits_planes(product) ? FFN_FLOAT32 : product->x_dtype);
  share_turns(ffn_gpu_largest_cluster(context, kernel), tile_warps, &plan);
  plan_wide_turns(product, &plan);
  plan.prefetches = plan.wide_turns > 0 && plan.token_tiles == 1 && ffn_weight_bytes(product) <= MOST_PREFETCHED_BYTES;

  const int64_t finishing_warps = ffn_min(tile_warps, TILE_WARPS);
  const int sums_bytes = plan.warps * FFN_DIRECT_WARP_BYTES;
  const int spreading_bytes = plan.splits > 1 ? 0 : ffn_gpu_spreading_bytes(context, tiles);
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = kernel,
                                 .blocks = tiles * plan.splits,
                                 .threads = 32 * (int)ffn_max(plan.warps, finishing_warps),
                                 .shared_bytes = (int)ffn_max(sums_bytes, spreading_bytes),
                                 .cluster = plan.splits,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan});
}
