#include "gpu/wgmma/shape.h"

#include "gpu/device/token_tiles.h"
#include "gpu/splits/plan.h"

// Works out the rest of a shape. False if the kernel cannot run it.
static bool complete(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_tile_layout layout, ffn_wgmma_shape *shape) {
  const int squares_multiple = p->paired && !layout.interleaved ? 128 : 64;
  shape->warpgroups = (shape->tall ? shape->width / 2 : shape->tokens) / FFN_WGMMA_ROWS;
  if (shape->tall ? layout.x_transposed : shape->warpgroups > ffn_wgmma_max_warpgroups(shape->width)) return false;
  if (layout.weight_transposed && shape->width % squares_multiple != 0) return false;

  shape->cluster = shape->splits * shape->pair;
  shape->unit_rows = ffn_ceil_div(ffn_tokens_to_expect(p), (int64_t)shape->tokens * shape->pair);
  shape->unit_columns = ffn_ceil_div(p->n * ffn_weight_count(p), shape->width);
  if (shape->cluster > FFN_WGMMA_MAX_CLUSTER || chip->resident[shape->cluster] == 0) return false;
  const bool one_wave = shape->unit_rows * shape->unit_columns <= chip->resident[shape->cluster];
  if (shape->splits > 1 && (p->batch_invariant || !one_wave || shape->splits > p->k / FFN_TILE_DEPTH)) return false;

  const int warp_staging = shape->splits > 1 ? 0 : shape->tall ? FFN_WGMMA_TALL_STAGING : FFN_WGMMA_WIDE_STAGING;
  shape->staging_bytes = 4 * shape->warpgroups * warp_staging;
  shape->stage_bytes = (shape->tokens + shape->width) * FFN_TILE_DEPTH * FFN_OPERAND_BYTES;
  const int others =
      shape->staging_bytes + FFN_WGMMA_BARRIER_BYTES + (p->groups.experts ? (int)sizeof(ffn_group_table) : 0);
  shape->stages = (int)ffn_min((chip->shared_bytes - others) / shape->stage_bytes, FFN_WGMMA_MAX_STAGES);
  const int sums_bytes = shape->tokens * ffn_wgmma_sums_pitch(shape->width, shape->tall) * (int)sizeof(float);
  return shape->splits == 1 || sums_bytes <= shape->stages * shape->stage_bytes;
}

enum { FEWEST_TALL_TOKENS = 40 };

// A last wave that is far from full ends sooner if all the blocks share it, in tiles of fewer tokens.
static ffn_wgmma_shape with_tail(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_wgmma_shape shape) {
  const int64_t resident = chip->resident[shape.cluster], units = shape.unit_rows * shape.unit_columns;
  const int64_t body_columns = units / resident * resident / shape.unit_rows;
  const int64_t columns = shape.unit_columns - body_columns;
  if (body_columns == 0 || columns == 0) return shape;
  const int64_t most_rows = (ffn_round_up(units, resident) - body_columns * shape.unit_rows) / columns;
  const int64_t share = ffn_max(ffn_ceil_div(p->m, most_rows * shape.pair), FEWEST_TALL_TOKENS);
  const int64_t tokens = ffn_round_up(share, shape.tall ? 8 : FFN_WGMMA_ROWS);
  if (tokens >= shape.tokens) return shape;
  shape.tail_tokens = (int)tokens;
  shape.tail_rows = ffn_ceil_div(p->m, tokens * shape.pair);
  shape.tail_columns = columns;
  return shape;
}

// Tall tiles that share `tokens` evenly among so many of them.
static int even_share(int64_t tokens, int64_t tiles) { return (int)ffn_round_up(ffn_ceil_div(tokens, tiles), 8); }

// The groups' sizes are unknown here, so there is nothing to model. Real routing is uneven, so a tile has room for
// twice the tokens expected. Tiles are halved if there would be too few to occupy the chip.
static ffn_wgmma_shape grouped_shape(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_tile_layout layout) {
  const int64_t expected = ffn_tokens_to_expect(p), experts = ffn_min(p->groups.experts, p->m);
  const int64_t room = ffn_min(ffn_min(2 * expected, p->groups.most_rows), FFN_WGMMA_MAX_GROUP_TOKENS);
  const int64_t whole_tiles = experts * ffn_ceil_div(p->n * ffn_weight_count(p), FFN_WGMMA_MAX_WIDTH);
  const bool halved = expected <= FFN_WGMMA_ROWS && whole_tiles < chip->resident[1];
  ffn_wgmma_shape shape = {.tall = true,
                           .tokens = even_share(room, 1),
                           .width = FFN_WGMMA_MAX_WIDTH / (halved ? 2 : 1),
                           .pair = expected > FFN_WGMMA_MAX_GROUP_TOKENS + 8 && chip->resident[2] ? 2 : 1,
                           .splits = 1};
  complete(chip, p, layout, &shape);
  return shape;
}

typedef struct {
  const ffn_wgmma_chip *chip;
  const ffn_product *product;
  ffn_tile_layout layout;
  ffn_shape_visitor *visit;
  void *user_data;
} search;

static void consider(const search *s, ffn_wgmma_shape shape) {
  for (shape.splits = 1; complete(s->chip, s->product, s->layout, &shape); shape.splits++) {
    // Half-width tall tiles move the most data for their work. That pays only in one wave of pairs.
    const bool one_wave = shape.unit_rows * shape.unit_columns <= s->chip->resident[shape.cluster];
    if (shape.tall && shape.width < FFN_WGMMA_MAX_WIDTH && !(one_wave && shape.pair == 2)) return;
    s->visit(s->user_data, &shape);
    const ffn_wgmma_shape tailed = with_tail(s->chip, s->product, shape);
    if (tailed.tail_columns) s->visit(s->user_data, &tailed);
  }
}

// Splits that are stored can be many, but their sums cost more to add. So they may also leave part of the chip idle.
static void consider_stored_splits(const search *s, ffn_wgmma_shape shape) {
  enum { MOST_HALVINGS = 2, FEWEST_SPLITS = 3 };
  shape.splits = 1;
  if (!ffn_is_slender(s->product) || s->layout.interleaved) return;
  if (!complete(s->chip, s->product, s->layout, &shape)) return;
  shape.stores_splits = true;
  const int64_t steps = ffn_ceil_div(s->product->k, FFN_TILE_DEPTH);
  const int64_t most = ffn_min(s->chip->resident[shape.cluster] / (shape.unit_rows * shape.unit_columns),
                               ffn_most_stored_splits(s->product, shape.unit_columns, shape.width));
  for (int halvings = 0; halvings <= MOST_HALVINGS && most >> halvings >= FEWEST_SPLITS; halvings++) {
    shape.splits = (int)ffn_ceil_div(steps, ffn_ceil_div(steps, most >> halvings));  // none is empty
    s->visit(s->user_data, &shape);
  }
}

void ffn_wgmma_each_shape(const ffn_wgmma_chip *chip, const ffn_product *product, ffn_tile_layout layout,
                          ffn_shape_visitor *visit, void *user_data) {
  const search s = {chip, product, layout, visit, user_data};
  const int64_t m = product->m;
  for (int pair = 1; pair <= 2; pair++) {
    for (int tokens = FFN_WGMMA_ROWS; tokens <= FFN_WGMMA_MAX_TOKENS; tokens += FFN_WGMMA_ROWS)
      for (int width = FFN_WGMMA_WIDTH_STEP; width <= FFN_WGMMA_MAX_WIDTH; width += FFN_WGMMA_WIDTH_STEP) {
        const bool has_idle_part = m <= (pair == 2 ? tokens : tokens - FFN_WGMMA_ROWS);  // a block, or a warpgroup
        if (has_idle_part) continue;
        const ffn_wgmma_shape wide = {.tokens = tokens, .width = width, .pair = pair};
        consider(&s, wide);
        consider_stored_splits(&s, wide);
      }
    if (product->n % FFN_CHUNK_ELEMENTS && !layout.interleaved) continue;  // tall tiles store ragged rows slowly
    for (int tokens = FFN_WGMMA_MAX_TOKENS; tokens >= FEWEST_TALL_TOKENS; tokens -= 8)
      for (int width = 128; width <= FFN_WGMMA_MAX_WIDTH; width *= 2)
        if ((pair == 1 || m > tokens) && even_share(m, pair * ffn_ceil_div(m, pair * tokens)) == tokens)
          consider(&s, (ffn_wgmma_shape){.tall = true, .tokens = tokens, .width = width, .pair = pair});
  }
}

typedef struct {
  const ffn_wgmma_chip *chip;
  const ffn_product *product;
  ffn_wgmma_shape shape;
  double time;
} fastest;

static void keep_if_faster(void *user_data, const ffn_wgmma_shape *shape) {
  fastest *best = user_data;
  const double time = ffn_wgmma_microseconds(ffn_wgmma_costs_for(best->product), best->chip, best->product, shape);
  if (time >= best->time) return;
  best->shape = *shape;
  best->time = time;
}

ffn_wgmma_shape ffn_wgmma_choose_shape(const ffn_wgmma_chip *chip, const ffn_product *product, ffn_tile_layout layout) {
  if (product->groups.experts) return grouped_shape(chip, product, layout);
  fastest best = {chip, product, .time = INFINITY};
  ffn_wgmma_each_shape(chip, product, layout, keep_if_faster, &best);
  return best.shape;
}
