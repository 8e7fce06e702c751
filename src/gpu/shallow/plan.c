#include "gpu/shallow/plan.h"

#include "gpu/runtime/launch.h"
#include "gpu/shallow/parameters.h"

enum {
  BEST_K = 8,  // if the rows of x and of the output are whole chunks
  BEST_K_OF_LARGE_OUTPUT = 24,
  BEST_K_OF_RAGGED_OUTPUT = 40,
  BEST_RAGGED_K = 80,
  BETTER_K = 320,
  FEWEST_TOKENS = 5,

  // Of all tokens. The direct kernel is quicker to start.
  FEWEST_OUTPUTS = 240000,
  LARGE_OUTPUT = 1000000,
};

static int64_t count_tiles(const ffn_product *p) {
  return ffn_ceil_div(p->n * ffn_weight_count(p), 2 * FFN_SHALLOW_HALF);
}

static bool suits(const ffn_product *p, int most_k) {
  if (p->batch_invariant || p->groups.experts || ffn_max(p->m, p->n) > FFN_MAX_TILED_SIZE) return false;
  if (!ffn_suits_tensor_cores(p)) return false;
  return p->k > 0 && p->k <= most_k && p->m >= FEWEST_TOKENS && p->m * p->n >= FEWEST_OUTPUTS;
}

bool ffn_shallow_is_best(const ffn_product *p) {
  if (p->norm.is_present) return false;
  if ((p->n | p->k) % FFN_CHUNK_ELEMENTS == 0)
    return suits(p, p->m * p->n >= LARGE_OUTPUT ? BEST_K_OF_LARGE_OUTPUT : BEST_K);
  return suits(p, ffn_lies_in_chunks(p) ? BEST_K_OF_RAGGED_OUTPUT : BEST_RAGGED_K);
}
bool ffn_shallow_is_better(const ffn_product *p) { return suits(p, BETTER_K); }

ffn_status ffn_run_shallow(const ffn_context *context, const char *name, const ffn_product *product) {
  const int64_t pair_bytes = 2 * ffn_dtype_bytes(product->out_dtype);
  const ffn_shallow_plan plan = {.tiles = (uint32_t)count_tiles(product),
                                 .stores_pairs = (product->n | product->out_stride) % 2 == 0 &&
                                                 (uintptr_t)product->out % (uintptr_t)pair_bytes == 0};
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_shallow_kernel(product->x_dtype),
                                 .blocks = plan.tiles * ffn_ceil_div(product->m, FFN_SHALLOW_TOKENS),
                                 .threads = FFN_SHALLOW_THREADS,
                                 .shared_bytes = FFN_SHALLOW_SHARED_BYTES,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan});
}
