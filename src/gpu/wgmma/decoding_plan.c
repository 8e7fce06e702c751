#include "core/error.h"
#include "gpu/device/token_tiles.h"
#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/given_shape.h"
#include "gpu/wgmma/maps.h"
#include "gpu/wgmma/plan.h"

enum {
  FEWEST_WEIGHT_STAGES = 2,
  GOOD_X_STAGES = 4,         // for each phase, which hide the cache's latency
  MOST_X_BYTES = 128 << 10,  // that are kept from the weights for those
  SMALL_THINGS_BYTES = FFN_TILE_LIST_BYTES + FFN_WGMMA_BARRIER_BYTES + sizeof(ffn_group_table),
  LONG_BAND_TILES = 4,  // whose x stays in the cache

  // In cycles. In a turn, each warpgroup takes one step.
  TURN = 550,
  TURN_FOR_A_TOKEN = 6,
  LONG_TURN = 1130,
  EPILOGUE_FOR_A_TOKEN = 16,
  SPLIT = 2500,
  SPLIT_FOR_64_SUMS = 16,
};

bool ffn_decoding_accepts(const ffn_product *p) {
  return ffn_choose_decoder(p, FFN_IN_WGMMA) != FFN_NO_DECODER && p->k % FFN_TILE_DEPTH == 0 && ffn_has_boxes(p);
}

static bool is_long(int tokens) { return tokens == FFN_LONG_TILE_TOKENS; }

static int whole_width(int tokens) { return ffn_decoding_warpgroups(is_long(tokens)) * FFN_WGMMA_ROWS; }

static int phases_of(const ffn_wgmma_shape *shape) { return whole_width(shape->tokens) / shape->width; }

// About 128 bytes of each row, for each phase.
static int segment_of(const ffn_product *p, const ffn_wgmma_shape *shape) {
  return (ffn_format_bytes(p->weight[0].format, 256) < 256 ? 256 : 128) * phases_of(shape);
}

static ffn_wgmma_shape shape_of(const ffn_product *p, int tokens, int width, int splits) {
  return (ffn_wgmma_shape){.tall = true,
                           .tokens = tokens,
                           .width = width,
                           .pair = 1,
                           .splits = splits,
                           .warpgroups = ffn_decoding_warpgroups(is_long(tokens)),
                           .cluster = splits,
                           .stage_bytes = tokens * FFN_TILE_DEPTH * FFN_OPERAND_BYTES,
                           .unit_rows = ffn_ceil_div(ffn_tokens_to_expect(p), tokens),
                           .unit_columns = ffn_ceil_div(p->n * ffn_weight_count(p), width)};
}

static int64_t waves_of(const ffn_wgmma_chip *chip, const ffn_wgmma_shape *shape) {
  return ffn_ceil_div(shape->unit_rows * shape->unit_columns, chip->resident[shape->cluster]);
}

static bool can_run(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_wgmma_shape *shape) {
  if (shape->splits == 1 && phases_of(shape) == 1) return true;
  if (p->batch_invariant || chip->resident[shape->cluster] == 0 || waves_of(chip, shape) > 1) return false;
  return shape->splits == 1 || shape->splits <= p->k / segment_of(p, shape);
}

static int64_t cycles_of(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_wgmma_shape *shape) {
  const int64_t segment = segment_of(p, shape), columns = ffn_ceil_div(p->k, segment * shape->splits) * segment;
  const int64_t turns = ffn_ceil_div(ffn_min(columns, p->k) / FFN_TILE_DEPTH, phases_of(shape));
  const int64_t tokens = ffn_min(p->m, shape->tokens);
  const int64_t turn = is_long(shape->tokens) ? LONG_TURN : TURN + TURN_FOR_A_TOKEN * shape->tokens;
  const int64_t epilogue = EPILOGUE_FOR_A_TOKEN * tokens * whole_width(shape->tokens) / FFN_WGMMA_MAX_WIDTH;
  const int64_t split = SPLIT + tokens * shape->width / 64 * SPLIT_FOR_64_SUMS;
  return waves_of(chip, shape) * (turns * turn + epilogue) + (shape->splits > 1 ? split : 0);
}

static int room_for(int64_t tokens) {
  return (int)ffn_round_up(ffn_min(ffn_max(tokens, 1), FFN_DECODING_MAX_TOKENS), FFN_DECODING_TOKEN_STEP);
}

static ffn_wgmma_shape choose_shape(const ffn_wgmma_chip *chip, const ffn_product *p) {
  // Real routing is uneven, so a group's tile has some room to spare. More would leave the weights too few stages.
  if (p->groups.experts)
    return shape_of(p, room_for(ffn_min(ffn_tokens_to_expect(p) * 5 / 4, p->groups.most_rows)), FFN_WGMMA_MAX_WIDTH, 1);
  const int most = p->m > FFN_DECODING_MAX_TOKENS ? FFN_LONG_TILE_TOKENS : room_for(p->m);
  ffn_wgmma_shape best = shape_of(p, most, whole_width(most), 1);
  int64_t fewest = INT64_MAX;
  for (int tokens = most; tokens >= FFN_DECODING_TOKEN_STEP; tokens /= 2) {
    for (int width = whole_width(tokens); width >= (is_long(tokens) ? whole_width(tokens) : FFN_WGMMA_ROWS);
         width /= 2) {
      for (int splits = 1; splits <= FFN_WGMMA_MAX_SPLITS; splits++) {
        const ffn_wgmma_shape shape = shape_of(p, tokens, width, splits);
        if (!can_run(chip, p, &shape)) break;
        const int64_t cycles = cycles_of(chip, p, &shape);
        if (cycles >= fewest) continue;
        fewest = cycles;
        best = shape;
      }
    }
  }
  return best;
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
  own->has_one_tile = !p->groups.experts && waves_of(chip, shape) == 1;
  own->round_tokens = own->has_one_tile ? shape->tokens : tokens_of_a_round(chip, shape, own);
  if (!own->has_one_tile) shape->staging_bytes = sums_bytes(shape, own->round_tokens);
  shape->staging_bytes += FFN_TILE_LIST_BYTES;
  const int table_bytes = p->groups.experts ? (int)sizeof(ffn_group_table) : 0;
  const int room = chip->shared_bytes - shape->staging_bytes - FFN_WGMMA_BARRIER_BYTES - table_bytes;
  const int for_x = (int)ffn_min((int64_t)GOOD_X_STAGES * own->phases * shape->stage_bytes, MOST_X_BYTES);
  own->stages =
      (int)ffn_min(ffn_max((room - for_x) / own->stage_bytes, FEWEST_WEIGHT_STAGES), FFN_WGMMA_MAX_WEIGHT_STAGES);
  const int x_stages = (int)ffn_min((room - own->stages * own->stage_bytes) / shape->stage_bytes, FFN_WGMMA_MAX_STAGES);
  shape->stages = x_stages / own->phases * own->phases;
}

ffn_status ffn_run_decoding(const ffn_context *context, const char *name, const ffn_product *product) {
  const ffn_wgmma_chip chip = ffn_wgmma_chip_of(context);
  ffn_wgmma_shape shape = choose_shape(&chip, product);
  const ffn_stage_size size = {shape.width / 2, segment_of(product, &shape)};
  ffn_decoding_plan own = {.stage_bytes = ffn_staged_bytes(product, size),
                           .segment = (uint32_t)size.segment,
                           .half_shift = __builtin_ctz((unsigned)size.half_rows),
                           .phases = phases_of(&shape),
                           .x_stage_chunks = shape.stage_bytes / FFN_CHUNK_BYTES};
  divide_memory(&chip, product, &shape, &own);
  const ffn_status status =
      ffn_plan_staging(product, ffn_choose_decoder(product, FFN_IN_WGMMA), size, true, &own.staging);
  if (status) return status;

  ffn_wgmma_plan plan;
  ffn_begin_wgmma_plan(product, &shape, &plan);
  ffn_divide_steps(&plan, size.segment / FFN_TILE_DEPTH);
  if (is_long(shape.tokens)) plan.band = LONG_BAND_TILES;
  plan.weights_ring_bytes = own.stages * own.stage_bytes;
  const matrices x = {product->x.data, product->k, product->m, product->x.row_stride, 1, 0};
  if (!product->groups.experts && !map_operand(&plan.x, x, false, 1, shape.tokens))
    return ffn_fail(FFN_DEVICE_ERROR, "could not describe an operand to the GPU's copy engine");

  const void *kernel = (product->x_dtype == FFN_BFLOAT16 ? ffn_decoding_kernel_bfloat16
                                                         : ffn_decoding_kernel_float16)(is_long(shape.tokens));
  ffn_gpu_launch launch = ffn_wgmma_launch_of(name, kernel, product, &chip, &shape);
  launch.threads = 128 * (shape.warpgroups + 1);
  const int64_t tiles = ffn_token_tiles(product, shape.tokens) * shape.unit_columns;
  launch.blocks *= ffn_ceil_div(tiles, launch.blocks * FFN_MOST_LISTED_TILES);  // whole waves
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan, &own});
}
