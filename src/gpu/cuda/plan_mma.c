// What the two tensor-core tile kernels accept, and the launch of the mma kernel.
#include "gpu/cuda/plans.h"
#include "gpu/launch.h"

enum { MAX_SIZE = 1 << 29 };  // the kernels count in 32 bits

// Runs of `length` elements that are aligned and do not overlap, as the copy engine requires.
static bool has_tidy_runs(const void *data, int64_t length, int64_t stride) {
  return ffn_runs_aligned(data, stride) && stride >= length && stride < INT64_C(1) << 39;
}

static bool can_load(const ffn_operand *matrix, bool transposed, int64_t rows, int64_t k) {
  if (transposed) return matrix->row_stride == 1 && has_tidy_runs(matrix->data, rows, matrix->column_stride);
  return matrix->column_stride == 1 && has_tidy_runs(matrix->data, k, matrix->row_stride);
}

ffn_tile_layout ffn_tile_layout_of(const ffn_product *p) {
  return (ffn_tile_layout){.x_transposed = p->x.column_stride != 1,
                           .weight_transposed = p->weight[0].column_stride != 1,
                           .interleaved = ffn_columns_interleaved(p)};
}

// Tokens are gathered in whole chunks, with 32-bit strides.
static bool can_gather(const ffn_product *p) {
  const int64_t lowest = ffn_min(p->expert_stride[0], p->expert_stride[ffn_weight_count(p) - 1]);
  return p->k % 8 == 0 && p->x.row_stride < INT64_C(1) << 30 && ffn_experts_aligned(p) &&
         (p->groups.experts == 1 || lowest > 0) && ffn_max(p->expert_stride[0], p->expert_stride[1]) < INT64_C(1) << 39;
}

bool ffn_tiles_accept(const ffn_product *p) {
  const ffn_tile_layout layout = ffn_tile_layout_of(p);
  if (p->dtype == FFN_FLOAT32 || p->k == 0 || ffn_max(ffn_max(p->m, p->n), p->k) > MAX_SIZE) return false;
  if (!can_load(&p->x, layout.x_transposed, p->m, p->k)) return false;
  if (p->groups.experts && !can_gather(p)) return false;
  if (layout.interleaved) return has_tidy_runs(p->weight[0].data, 2 * p->n, p->weight[0].column_stride);
  return can_load(&p->weight[0], layout.weight_transposed, p->n, p->k) &&
         can_load(&p->weight[ffn_weight_count(p) - 1], layout.weight_transposed, p->n, p->k);
}

// Runs must also end on a whole chunk. cp.async can be told to take less, but counts as reading all 16 bytes, which at
// the end of a matrix lie outside it.
bool ffn_mma_accepts(const ffn_product *p) {
  const ffn_tile_layout layout = ffn_tile_layout_of(p);
  const int64_t x_run = layout.x_transposed ? p->m : p->k;
  const int64_t weight_run = layout.interleaved ? 2 * p->n : layout.weight_transposed ? p->n : p->k;
  return ffn_tiles_accept(p) && x_run % 8 == 0 && weight_run % 8 == 0;
}

static int64_t count_tiles(const ffn_product *p, int side) {
  return ffn_token_tiles(p, side) * ffn_ceil_div(p->n, side / ffn_weight_count(p));
}

ffn_status ffn_run_mma(const ffn_context *context, const char *name, const ffn_product *product) {
  // Large tiles do twice the arithmetic for each byte, but only pay when there are enough to occupy the chip.
  const int side = ffn_tokens_to_expect(product) > 64 &&
                           3 * count_tiles(product, 128) >= 2 * (int64_t)ffn_gpu_multiprocessors(context)
                       ? 128
                       : 64;
  const ffn_tile_layout layout = ffn_tile_layout_of(product);
  const ffn_gpu_launch launch = {
      .name = name,
      .kernel = ffn_mma_kernel(product->dtype, side, layout, product->groups.experts),
      .blocks = count_tiles(product, side),
      .threads = FFN_MMA_THREADS,
      .shared_bytes = FFN_MMA_STAGES * 2 * side * FFN_TILE_DEPTH * 2,
      .static_shared_bytes = product->groups.experts ? (int)ffn_round_up(sizeof(ffn_group_table), 128) : 0};
  return ffn_gpu_start(context, &launch, (const void *[]){product, &layout});
}
