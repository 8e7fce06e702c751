#include "core/error.h"
#include "gpu/device/token_tiles.h"
#include "gpu/runtime/device.h"
#include "gpu/wgmma/decoding_tiling.h"
#include "gpu/wgmma/given_shape.h"
#include "gpu/wgmma/maps.h"
#include "gpu/wgmma/plan.h"

enum {
  FEWEST_WEIGHT_STAGES = 2,
  GOOD_X_STAGES = 4,         // for each phase, which hide the cache's latency
  MOST_X_BYTES = 128 << 10,  // that are kept from the weights for those
  SMALL_THINGS_BYTES = FFN_TILE_LIST_BYTES + FFN_WGMMA_BARRIER_BYTES + sizeof(ffn_group_table),
  LONG_BAND_TILES = 4,  // whose x stays in the cache
  FLAGS_BYTES = FFN_FLAGS_OF_A_BLOCK * sizeof(uint64_t),
  TILE_SUMS_BYTES = FFN_DECODING_MAX_TOKENS * FFN_WGMMA_MAX_WIDTH * sizeof(float),
};

bool ffn_decoding_accepts(const ffn_product *p) {
  return ffn_choose_decoder(p, FFN_IN_WGMMA) != FFN_NO_DECODER && p->k % FFN_TILE_DEPTH == 0 && ffn_has_boxes(p);
}

int64_t ffn_decoding_workspace_bytes(const ffn_context *context, const ffn_product *p) {
  const int64_t blocks = ffn_may_share_tiles(p) ? ffn_gpu_facts_of(context)->multiprocessors : 0;
  return blocks * (FLAGS_BYTES + TILE_SUMS_BYTES);
}

static int sums_bytes(const ffn_wgmma_shape *shape, int tokens) {
  return tokens * ffn_wgmma_sums_pitch(shape->width, true) * (int)sizeof(float);
}

// Fewer rounds are faster, if they leave the rings enough room.
static int tokens_of_a_round(const ffn_wgmma_chip *chip, const ffn_wgmma_shape *shape, const ffn_decoding_plan *own) {
  const int half = (int)ffn_max(shape->tokens, FFN_DECODING_MAX_TOKENS) / 2;
  const int rings = GOOD_X_STAGES * shape->stage_bytes + FEWEST_WEIGHT_STAGES * own->stage_bytes;
  return sums_bytes(shape, half) + rings + SMALL_THINGS_BYTES <= chip->shared_bytes ? half : half / 2;
}

// The weights get what the sums and x do not need.
static void divide_memory(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_wgmma_shape *shape,
                          ffn_decoding_plan *own) {
  own->round_tokens = own->has_one_tile ? shape->tokens : tokens_of_a_round(chip, shape, own);
  if (!own->has_one_tile)
    shape->staging_bytes = sums_bytes(shape, own->round_tokens);
  else if (ffn_is_long_tile(shape))
    shape->staging_bytes = 4 * shape->warpgroups * FFN_WGMMA_TALL_STAGING;
  shape->staging_bytes += FFN_TILE_LIST_BYTES;
  const int table_bytes = p->groups.experts ? (int)sizeof(ffn_group_table) : 0;
  const int room = chip->shared_bytes - shape->staging_bytes - FFN_WGMMA_BARRIER_BYTES - table_bytes;
  const int for_x = (int)ffn_min((int64_t)GOOD_X_STAGES * own->phases * shape->stage_bytes, MOST_X_BYTES);
  own->stages =
      (int)ffn_min(ffn_max((room - for_x) / own->stage_bytes, FEWEST_WEIGHT_STAGES), FFN_WGMMA_MAX_WEIGHT_STAGES);
  const int x_stages = (int)ffn_min((room - own->stages * own->stage_bytes) / shape->stage_bytes, FFN_WGMMA_MAX_STAGES);
  shape->stages = x_stages / own->phases * own->phases;
}

static int64_t count_clusters(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_decoding_tiling *t) {
  const int64_t resident = chip->resident[t->shape.cluster];
  if (t->shared_units) return resident;
  const int64_t units = ffn_token_tiles(p, t->shape.tokens) * t->shape.unit_columns;
  // A last wave that few blocks take part in would leave memory idle. With groups, the kernel evens out the waves.
  const bool evens_out = t->shape.unit_rows == 1 && !p->groups.experts;
  const int64_t clusters = evens_out ? ffn_ceil_div(units, ffn_ceil_div(units, resident)) : ffn_min(units, resident);
  return clusters * ffn_ceil_div(units, clusters * FFN_MOST_LISTED_TILES);  // whole waves
}

static ffn_shares shares_in(void *workspace, const ffn_wgmma_chip *chip, const ffn_product *p,
                            const ffn_decoding_tiling *t) {
  return (ffn_shares){.units = (uint32_t)t->shared_units,
                      .segments = (uint32_t)ffn_ceil_div(p->k, t->segment),
                      .flags = workspace,
                      .sums = (float *)((char *)workspace + (ptrdiff_t)chip->resident[1] * FLAGS_BYTES)};
}

ffn_status ffn_run_decoding(const ffn_context *context, const char *name, const ffn_product *product, void *workspace) {
  const ffn_wgmma_chip chip = ffn_wgmma_chip_of(context);
  const ffn_decoding_tiling chosen = ffn_choose_decoding_tiling(&chip, product);
  ffn_wgmma_shape shape = chosen.shape;
  const ffn_stage_size size = {shape.width / 2, chosen.segment};
  const bool is_long = ffn_is_long_tile(&shape);
  ffn_decoding_plan own = {.stage_bytes = ffn_staged_bytes(product, size),
                           .segment = (uint32_t)size.segment,
                           .half_shift = __builtin_ctz((unsigned)size.half_rows),
                           .phases = chosen.phases,
                           .x_stage_chunks = shape.stage_bytes / FFN_CHUNK_BYTES,
                           .has_one_tile = ffn_has_one_tile(product, &chosen)};
  if (chosen.shared_units) own.shares = shares_in(workspace, &chip, product, &chosen);
  divide_memory(&chip, product, &shape, &own);
  const ffn_status status =
      ffn_plan_staging(product, ffn_choose_decoder(product, FFN_IN_WGMMA), size, true, &own.staging);
  if (status) return status;

  ffn_wgmma_plan plan;
  ffn_begin_wgmma_plan(product, &shape, &plan);
  ffn_divide_steps(&plan, size.segment / FFN_TILE_DEPTH);
  own.ends_quickly = own.has_one_tile && plan.has_whole_chunks && ffn_has_plain_epilogue(product);
  if (is_long) plan.band = LONG_BAND_TILES;
  plan.weights_ring_bytes = own.stages * own.stage_bytes;
  const matrices x = {product->x.data, product->k, product->m, product->x.row_stride, 1, 0};
  if (!product->groups.experts && !map_operand(&plan.x, x, false, 1, shape.tokens))
    return ffn_fail(FFN_DEVICE_ERROR, "could not describe an operand to the GPU's copy engine");

  const void *kernel =
      (product->x_dtype == FFN_BFLOAT16 ? ffn_decoding_kernel_bfloat16 : ffn_decoding_kernel_float16)(is_long);
  ffn_gpu_launch launch = ffn_wgmma_launch_of(name, kernel, product, &chip, &shape);
  launch.threads = 128 * (shape.warpgroups + 1);
  launch.blocks = count_clusters(&chip, product, &chosen) * shape.cluster;
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan, &own});
}
