#include "core/error.h"
#include "gpu/device/token_tiles.h"
#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/given_shape.h"
#include "gpu/wgmma/maps.h"
#include "gpu/wgmma/plan.h"

enum {
  GOOD_X_BYTES = 64 << 10,  // which hide the cache's latency even in the shortest steps
  FEWEST_X_STAGES = 4,
  FEWEST_WEIGHT_STAGES = 2,
  LONG_BAND_TILES = 4,  // whose x stays in the cache

  // In cycles.
  STEP_FOR_A_TOKEN = 8,  // unless the decoding takes longer
  DECODING_STEP = 800,
  LONG_STEP = 860,
  SPLIT = 4000,
  SPLIT_FOR_A_TOKEN = 96,
  EPILOGUE_FOR_A_TOKEN = 24,
};

bool ffn_decoding_accepts(const ffn_product *p) {
  return ffn_choose_decoder(p, FFN_IN_WGMMA) != FFN_NO_DECODER && p->k % FFN_TILE_DEPTH == 0 && ffn_has_boxes(p);
}

// About 128 bytes of each row.
static int segment_of(const ffn_product *p) { return ffn_format_bytes(p->weight[0].format, 256) < 256 ? 256 : 128; }

static int whole_steps(int64_t tokens) { return (int)ffn_round_up(tokens, FFN_DECODING_TOKEN_STEP); }

static bool is_long(int tokens) { return tokens == FFN_LONG_TILE_TOKENS; }

static ffn_wgmma_shape shape_of(const ffn_product *p, int tokens, int splits) {
  const int width = is_long(tokens) ? FFN_LONG_TILE_WIDTH : FFN_WGMMA_MAX_WIDTH;
  return (ffn_wgmma_shape){.tall = true,
                           .tokens = tokens,
                           .width = width,
                           .pair = 1,
                           .splits = splits,
                           .warpgroups = 2,
                           .cluster = splits,
                           .stage_bytes = tokens * FFN_TILE_DEPTH * FFN_OPERAND_BYTES,
                           .staging_bytes = splits > 1 && !is_long(tokens) ? 0 : 8 * FFN_WGMMA_TALL_STAGING,
                           .unit_rows = ffn_ceil_div(ffn_tokens_to_expect(p), tokens),
                           .unit_columns = ffn_ceil_div(p->n * ffn_weight_count(p), width)};
}

static int64_t cycles_of(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_wgmma_shape *shape) {
  const int64_t waves = ffn_ceil_div(shape->unit_rows * shape->unit_columns, chip->resident[shape->cluster]);
  const int64_t steps = ffn_ceil_div(p->k, (int64_t)segment_of(p) * shape->splits) * segment_of(p) / FFN_TILE_DEPTH;
  const int tokens = (int)ffn_min(shape->tokens, FFN_DECODING_MAX_TOKENS);  // of a warpgroup's sums
  const int64_t step = is_long(shape->tokens) ? LONG_STEP : ffn_max(STEP_FOR_A_TOKEN * tokens, DECODING_STEP);
  if (shape->splits > 1) return steps * step + SPLIT + SPLIT_FOR_A_TOKEN * tokens;
  return waves * (steps * step + EPILOGUE_FOR_A_TOKEN * tokens);
}

static bool can_split(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_wgmma_shape *shape) {
  const bool one_wave = shape->unit_rows * shape->unit_columns <= chip->resident[shape->cluster];
  return !p->batch_invariant && one_wave && shape->splits <= p->k / segment_of(p);
}

// Long tiles shrink weights that exceed float16 run by run, and others step by step, which can change the bits.
static bool can_be_long(const ffn_product *p) {
  return p->m > FFN_DECODING_MAX_TOKENS && !(p->batch_invariant && p->x_dtype == FFN_FLOAT16);
}

static ffn_wgmma_shape choose_shape(const ffn_wgmma_chip *chip, const ffn_product *p) {
  // Real routing is uneven, so a group's tile has room for twice the tokens expected.
  const int64_t room = p->groups.experts ? ffn_min(2 * ffn_tokens_to_expect(p), p->groups.most_rows) : p->m;
  ffn_wgmma_shape best = shape_of(p, whole_steps(ffn_min(ffn_max(room, 1), FFN_DECODING_MAX_TOKENS)), 1);
  if (p->groups.experts) return best;
  int64_t fewest = INT64_MAX;
  const int most = can_be_long(p) ? FFN_LONG_TILE_TOKENS : best.tokens;
  for (int tokens = most; tokens >= FFN_DECODING_TOKEN_STEP; tokens /= 2) {
    for (int splits = 1; splits <= FFN_WGMMA_MAX_SPLITS; splits++) {
      const ffn_wgmma_shape shape = shape_of(p, tokens, splits);
      if (splits > 1 && !can_split(chip, p, &shape)) break;
      const int64_t cycles = cycles_of(chip, p, &shape);
      if (cycles >= fewest) continue;
      fewest = cycles;
      best = shape;
    }
  }
  return best;
}

// The weights get what x does not need.
static void divide_memory(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_wgmma_shape *shape,
                          ffn_weights_ring *weights) {
  const int table_bytes = p->groups.experts ? (int)sizeof(ffn_group_table) : 0;
  const int room = chip->shared_bytes - shape->staging_bytes - FFN_WGMMA_BARRIER_BYTES - table_bytes;
  const int for_x = (int)ffn_max((int64_t)FEWEST_X_STAGES * shape->stage_bytes, GOOD_X_BYTES);
  weights->stages = (int)ffn_max((room - for_x) / weights->stage_bytes, FEWEST_WEIGHT_STAGES);
  shape->stages = (int)ffn_min((room - weights->stages * weights->stage_bytes) / shape->stage_bytes,
                               FFN_WGMMA_MAX_STAGES - weights->stages);
}

ffn_status ffn_run_decoding(const ffn_context *context, const char *name, const ffn_product *product) {
  const ffn_wgmma_chip chip = ffn_wgmma_chip_of(context);
  ffn_wgmma_shape shape = choose_shape(&chip, product);
  const ffn_stage_size size = {shape.width / 2, segment_of(product)};
  ffn_weights_ring weights = {.stage_bytes = ffn_staged_bytes(product, size)};
  divide_memory(&chip, product, &shape, &weights);
  const ffn_status status =
      ffn_plan_staging(product, ffn_choose_decoder(product, FFN_IN_WGMMA), size, true, &weights.staging);
  if (status) return status;

  ffn_wgmma_plan plan;
  ffn_begin_wgmma_plan(product, &shape, &plan);
  if (is_long(shape.tokens)) plan.band = LONG_BAND_TILES;
  plan.step_mask = size.segment / FFN_TILE_DEPTH - 1;
  plan.weights_ring_bytes = weights.stages * weights.stage_bytes;
  const matrices x = {product->x.data, product->k, product->m, product->x.row_stride, 1, 0};
  if (!product->groups.experts && !map_operand(&plan.x, x, false, 1, shape.tokens))
    return ffn_fail(FFN_DEVICE_ERROR, "could not describe an operand to the GPU's copy engine");

  const void *kernel = (product->x_dtype == FFN_BFLOAT16 ? ffn_decoding_kernel_bfloat16
                                                         : ffn_decoding_kernel_float16)(is_long(shape.tokens));
  const ffn_gpu_launch launch = ffn_wgmma_launch_of(name, kernel, product, &chip, &shape);
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan, &weights});
}
