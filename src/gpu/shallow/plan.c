#include "gpu/shallow/plan.h"

#include "gpu/runtime/launch.h"
#include "gpu/shallow/parameters.h"

enum {
  PLANES = 3,
  BEST_K = 32,  // twice that for an output whose rows are not whole chunks
  BETTER_K = 256,
  BETTER_K_IN_PLANES = 64,
  FEWEST_TOKENS = 17,

  // Of all tokens. The direct kernel is quicker to start.
  FEWEST_OUTPUTS = 240000,
  FEWEST_OUTPUTS_IN_PLANES = 500000,
};

static int64_t count_tiles(const ffn_product *p) {
  return ffn_ceil_div(p->n * ffn_weight_count(p), 2 * FFN_SHALLOW_HALF);
}

static bool suits(const ffn_product *p, int most_k) {
  if (p->batch_invariant || p->groups.experts || ffn_max(p->m, p->n) > FFN_MAX_TILED_SIZE) return false;
  if (!ffn_suits_tensor_cores(p) && !ffn_suits_planes(p)) return false;
  const int fewest_outputs = ffn_suits_planes(p) ? FEWEST_OUTPUTS_IN_PLANES : FEWEST_OUTPUTS;
  return p->k > 0 && p->k <= most_k && p->m >= FEWEST_TOKENS && p->m * p->n >= fewest_outputs;
}

bool ffn_shallow_is_best(const ffn_product *p) { return suits(p, p->n % FFN_CHUNK_ELEMENTS ? 2 * BEST_K : BEST_K); }
bool ffn_shallow_is_better(const ffn_product *p) {
  return suits(p, ffn_suits_planes(p) ? BETTER_K_IN_PLANES : BETTER_K);
}

ffn_status ffn_run_shallow(const ffn_context *context, const char *name, const ffn_product *product) {
  const bool in_planes = ffn_suits_planes(product);
  const int64_t pair_bytes = 2 * ffn_dtype_bytes(product->out_dtype);
  const ffn_shallow_plan plan = {.tiles = (uint32_t)count_tiles(product),
                                 .stores_pairs = (product->n | product->out_stride) % 2 == 0 &&
                                                 (uintptr_t)product->out % (uintptr_t)pair_bytes == 0};
  const int operand_bytes = (in_planes ? PLANES : 1) * FFN_SHALLOW_PLANE_BYTES;
  const ffn_gpu_launch launch = {
      .name = name,
      .kernel = ffn_shallow_kernel(in_planes ? FFN_FLOAT32 : product->x_dtype),
      .blocks = plan.tiles * ffn_ceil_div(product->m, FFN_SHALLOW_TOKENS),
      .threads = FFN_SHALLOW_THREADS,
      .shared_bytes = (int)ffn_max(operand_bytes, FFN_SHALLOW_TOKENS * FFN_SHALLOW_SUMS_PITCH),
      .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan});
}
