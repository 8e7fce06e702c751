#include "gpu/wgmma/decoding_tiling.h"

#include "gpu/device/token_tiles.h"

enum {
  FEWEST_SHARED_WEIGHTS = 4 << 20,
  LONGEST_SHARED_K = 1 << 20,  // so that the kernel can count in 32 bits
  THROTTLING_PERCENT = 6,      // by which a full chip is slower

  // In cycles. In a turn, each warpgroup takes one step.
  TURN = 530,
  TURN_FOR_A_TOKEN = 7,
  LONG_TURN = 1140,
  EPILOGUE_FOR_A_TOKEN = 75,
  QUICK_END_FOR_A_TOKEN = 35,
  SPLIT = 2000,
  SPLIT_FOR_64_SUMS = 8,
  SHARE = 1300,
  SHARE_FOR_64_SUMS = 7,  // each time that they are written or read
};

static int warpgroups_for(int tokens) { return ffn_decoding_warpgroups(tokens == FFN_LONG_TILE_TOKENS); }
static int whole_width(int tokens) { return warpgroups_for(tokens) * FFN_WGMMA_ROWS; }
static int64_t units_of(const ffn_decoding_tiling *t) { return t->shape.unit_rows * t->shape.unit_columns; }

// A segment is about 128 bytes of each row, for each phase.
static ffn_decoding_tiling tiling_of(const ffn_wgmma_chip *chip, const ffn_product *p, int tokens, int width,
                                     int splits) {
  ffn_decoding_tiling t = {.shape = {.tall = true,
                                     .tokens = tokens,
                                     .width = width,
                                     .pair = 1,
                                     .splits = splits,
                                     .warpgroups = warpgroups_for(tokens),
                                     .cluster = splits,
                                     .stage_bytes = tokens * FFN_TILE_DEPTH * FFN_OPERAND_BYTES,
                                     .unit_rows = ffn_ceil_div(ffn_tokens_to_expect(p), tokens),
                                     .unit_columns = ffn_ceil_div(ffn_weight_rows(p), width)},
                           .phases = whole_width(tokens) / width};
  t.segment = (ffn_format_bytes(p->weight[0].format, 256) < 256 ? 256 : 128) * t.phases;
  t.waves = chip->resident[splits] ? ffn_ceil_div(units_of(&t), chip->resident[splits]) : INT64_MAX;
  return t;
}

static bool can_run(const ffn_product *p, const ffn_decoding_tiling *t) {
  if (t->shape.splits == 1 && t->phases == 1) return true;
  if (p->batch_invariant || t->waves > 1) return false;
  return t->shape.splits == 1 || t->shape.splits <= p->k / t->segment;
}

// A call with a workspace costs the host more, so only a product that may gain has one.
bool ffn_may_share_tiles(const ffn_product *p) {
  if (p->batch_invariant || p->groups.experts || !ffn_has_quantized_weight(p)) return false;
  if (p->m <= FFN_DECODING_MAX_TOKENS || p->k > LONGEST_SHARED_K || p->k % FFN_TILE_DEPTH) return false;
  const bool rounds_x = p->may_quantize_x && p->weight[0].format.code == FFN_FORMAT_FP8;
  return !rounds_x && p->x_dtype != FFN_FLOAT32 && ffn_weight_rows(p) * p->k >= FEWEST_SHARED_WEIGHTS;
}

static int64_t count_segments(const ffn_product *p, const ffn_decoding_tiling *t) {
  return units_of(t) * ffn_ceil_div(p->k, t->segment);
}

// Or 0.
static int64_t units_to_share(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_decoding_tiling *t) {
  const int64_t blocks = chip->resident[1], units = units_of(t);
  if (!ffn_may_share_tiles(p) || !ffn_is_long_tile(&t->shape) || t->shape.splits > 1) return 0;
  if (units % blocks == 0 || t->waves >= FFN_MOST_LISTED_TILES || count_segments(p, t) < blocks) return 0;
  return units < blocks ? units : blocks + units % blocks;
}

bool ffn_has_one_tile(const ffn_product *p, const ffn_decoding_tiling *t) {
  const bool trades_halves = ffn_is_long_tile(&t->shape) && t->shape.splits == 1;
  return !p->groups.experts && t->waves == 1 && !trades_halves;
}

static int64_t cycles_of(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_decoding_tiling *t) {
  const ffn_wgmma_shape *shape = &t->shape;
  const int64_t tokens = ffn_min(p->m, shape->tokens), sums = tokens * shape->width / 64;
  const int64_t turn = ffn_is_long_tile(shape) ? LONG_TURN : TURN + TURN_FOR_A_TOKEN * shape->tokens;
  const int for_a_token = ffn_has_one_tile(p, t) ? QUICK_END_FOR_A_TOKEN : EPILOGUE_FOR_A_TOKEN;
  const int64_t epilogue = for_a_token * tokens * whole_width(shape->tokens) / FFN_WGMMA_MAX_WIDTH;
  if (t->shared_units) {
    const int64_t blocks = chip->resident[1], handovers = ffn_ceil_div(blocks, t->shared_units);
    const int64_t turns = ffn_ceil_div(count_segments(p, t), blocks) * t->segment / FFN_TILE_DEPTH;
    const int64_t multiplying = turns * turn * (100 + THROTTLING_PERCENT) / 100;
    return multiplying + t->waves * epilogue + SHARE + (1 + handovers) * sums * SHARE_FOR_64_SUMS;
  }
  const int64_t columns = ffn_ceil_div(p->k, (int64_t)t->segment * shape->splits) * t->segment;
  const int64_t turns = ffn_ceil_div(ffn_min(columns, p->k) / FFN_TILE_DEPTH, t->phases);
  return t->waves * (turns * turn + epilogue) + (shape->splits > 1 ? SPLIT + sums * SPLIT_FOR_64_SUMS : 0);
}

// With its tiles whole, and shared.
static void consider(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_decoding_tiling t,
                     ffn_decoding_tiling *best) {
  if (cycles_of(chip, p, &t) < cycles_of(chip, p, best)) *best = t;
  t.shared_units = units_to_share(chip, p, &t);
  if (t.shared_units && cycles_of(chip, p, &t) < cycles_of(chip, p, best)) *best = t;
}

static int room_for(int64_t tokens) {
  return (int)ffn_round_up(ffn_min(ffn_max(tokens, 1), FFN_DECODING_MAX_TOKENS), FFN_DECODING_TOKEN_STEP);
}

ffn_decoding_tiling ffn_choose_decoding_tiling(const ffn_wgmma_chip *chip, const ffn_product *p) {
  // Real routing is uneven, so a group's tile has some room to spare. More would leave the weights too few stages.
  if (p->groups.experts) {
    const int tokens = room_for(ffn_min(ffn_tokens_to_expect(p) * 5 / 4, p->groups.most_rows));
    return tiling_of(chip, p, tokens, FFN_WGMMA_MAX_WIDTH, 1);
  }
  const int most = p->m > FFN_DECODING_MAX_TOKENS ? FFN_LONG_TILE_TOKENS : room_for(p->m);
  ffn_decoding_tiling best = tiling_of(chip, p, most, whole_width(most), 1);
  for (int tokens = most; tokens >= FFN_DECODING_TOKEN_STEP; tokens /= 2) {
    const int narrowest = tokens == FFN_LONG_TILE_TOKENS ? whole_width(tokens) : FFN_WGMMA_ROWS;
    for (int width = whole_width(tokens); width >= narrowest; width /= 2) {
      for (int splits = 1; splits <= FFN_WGMMA_MAX_SPLITS; splits++) {
        const ffn_decoding_tiling t = tiling_of(chip, p, tokens, width, splits);
        if (!can_run(p, &t)) break;
        consider(chip, p, t, &best);
      }
    }
  }
  return best;
}
