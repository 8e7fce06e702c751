#include "gpu/kernels/portable.h"
#include "gpu/launch.h"
#include "gpu/plans.h"

ffn_status ffn_run_portable_dot(const ffn_context *context, const char *name, const ffn_product *product) {
  const int64_t expected = ffn_tokens_to_expect(product);
  const int tokens = expected == 1 ? 1 : expected <= 4 ? 4 : 8;
  const int64_t tiles = ffn_ceil_div(product->n, FFN_DOT_ROWS / ffn_weight_count(product));
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_portable_dot_kernel(product->dtype, tokens, product->groups.experts),
                                 .blocks = tiles * ffn_token_tiles(product, tokens),
                                 .threads = FFN_PORTABLE_THREADS};
  return ffn_gpu_start(context, &launch, (const void *[]){product});
}

ffn_status ffn_run_portable_tile(const ffn_context *context, const char *name, const ffn_product *product) {
  const int64_t tiles = ffn_ceil_div(product->n, FFN_PORTABLE_TILE / ffn_weight_count(product));
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_portable_tile_kernel(product->dtype, product->groups.experts),
                                 .blocks = tiles * ffn_token_tiles(product, FFN_PORTABLE_TILE),
                                 .threads = FFN_PORTABLE_THREADS};
  return ffn_gpu_start(context, &launch, (const void *[]){product});
}

ffn_status ffn_run_tidy(const ffn_context *context, const char *name, ffn_product *product, void *workspace) {
  const ffn_operand from = product->x;
  const int64_t rows = product->m / product->groups.rows_per_x;
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_tidy_kernel(),
                                 .blocks = ffn_ceil_div(rows * product->k, FFN_PORTABLE_THREADS),
                                 .threads = FFN_PORTABLE_THREADS};
  product->x = (ffn_operand){workspace, ffn_round_up(product->k, 8), 1};
  return ffn_gpu_start(context, &launch, (const void *[]){&from, &rows, &product->k, &workspace});
}

ffn_status ffn_run_act_and_mul(const ffn_context *context, const char *name, const ffn_gating *job) {
  const int64_t count = 16 / ffn_dtype_bytes(job->dtype);
  const bool aligned =
      ((uintptr_t)job->x | (uintptr_t)job->out) % 16 == 0 && (job->n | job->x_stride | job->out_stride) % count == 0;
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_act_and_mul_kernel(job->dtype, aligned, job->interleaved),
                                 .blocks = ffn_ceil_div(job->m * job->n / (aligned ? count : 1), FFN_GATING_THREADS),
                                 .threads = FFN_GATING_THREADS,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}
