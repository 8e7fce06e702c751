#include "gpu/mma/plan.h"

#include "gpu/device/token_tiles.h"
#include "gpu/mma/parameters.h"
#include "gpu/runtime/launch.h"

// Runs must also end on a whole chunk. cp.async can be told to take less, but counts as reading all 16 bytes, which at
// the end of a matrix lie outside it.
bool ffn_mma_accepts(const ffn_product *p) {
  const ffn_tile_layout layout = ffn_tile_layout_of(p);
  const int64_t x_run = layout.x_transposed ? p->m : p->k;
  const int64_t weight_run = layout.interleaved ? 2 * p->n : layout.weight_transposed ? p->n : p->k;
  return ffn_can_load_tiles(p) && x_run % FFN_CHUNK_ELEMENTS == 0 && weight_run % FFN_CHUNK_ELEMENTS == 0;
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
      .kernel = ffn_mma_kernel(product->x_dtype, side, layout, product->groups.experts),
      .blocks = count_tiles(product, side),
      .threads = FFN_MMA_THREADS,
      .shared_bytes = FFN_MMA_STAGES * 2 * side * FFN_TILE_DEPTH * FFN_OPERAND_BYTES,
      .static_shared_bytes = product->groups.experts ? (int)ffn_round_up(sizeof(ffn_group_table), 128) : 0};
  return ffn_gpu_start(context, &launch, (const void *[]){product, &layout});
}
