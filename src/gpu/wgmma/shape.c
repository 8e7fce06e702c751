#include "gpu/wgmma/shape.h"

#include "gpu/device/token_tiles.h"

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
  const int sums_bytes = shape->tokens * ffn_wgmma_sums_pitch(shape->width) * (int)sizeof(float);
  return shape->splits == 1 || sums_bytes <= shape->stages * shape->stage_bytes;
}

enum { TALL_HANDICAP = 5, FEWEST_TALL_TOKENS = 40 };  // tokens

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

// Like the largest of the values, but a little more where others come close to it.
static double soft_maximum(const double *values, int count) {
  double sum = 0;
  for (int i = 0; i < count; i++) {
    const double square = values[i] * values[i];
    sum += square * square * square * square;
  }
  return sqrt(sqrt(sqrt(sum)));
}

static double tile_area(const ffn_wgmma_shape *shape, int tokens) {
  return (double)(tokens + (shape->tall ? TALL_HANDICAP : 0)) * shape->width / FFN_WGMMA_ROWS;
}

// Microseconds for one step of a tile, if the caches keep up.
static double step_time(const ffn_product *p, const ffn_wgmma_shape *shape, int tokens, double throttling) {
  const double limits[] = {
      tile_area(shape, tokens) * 1.23e-3 * throttling,                  // tensor cores
      1.21 / (shape->stages - 1),                                       // latency, over the ring's depth
      0.11 + (double)(ffn_min(p->m, tokens) + shape->width) * 0.23e-3,  // copy engine
  };
  return soft_maximum(limits, FFN_COUNT(limits));
}

// The constants are fitted to the times of every shape on an H100, for layers from 576 × 1536 to 8192 × 28672 and 17
// to 4099 tokens. There the shape chosen is on average 2% slower than the best.
static double microseconds(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_wgmma_shape *shape) {
  const int64_t units = shape->unit_rows * shape->unit_columns, resident = chip->resident[shape->cluster];
  const double waves = (double)ffn_ceil_div(units, resident);
  const double steps = (double)ffn_ceil_div(p->k, (int64_t)FFN_TILE_DEPTH * shape->splits);
  const double busy = (double)(ffn_min(units, resident) * shape->cluster) / chip->resident[1];  // share of the chip
  const double tokens = (double)ffn_min(p->m, shape->tokens), width = shape->width;
  const double weight_bytes = 2.0 * (double)p->n * (double)p->k * ffn_weight_count(p);
  const double extra_readings =
      (double)((shape->tail_rows - shape->unit_rows) * shape->tail_columns) / (double)shape->unit_columns;
  const double cache_bytes = weight_bytes * ((double)shape->unit_rows + extra_readings) +
                             2.0 * (double)p->m * (double)p->k * (double)shape->unit_columns;
  const bool rereads = shape->unit_rows > 1, paired = shape->pair == 2;
  const int last_tokens = shape->tail_columns ? shape->tail_tokens : shape->tokens;
  // Over many waves, the data that unpaired blocks move costs power, and so clock rate.
  const double throttling = rereads && !paired && waves > 8 ? 1.03 : 1;
  const double step = step_time(p, shape, shape->tokens, throttling);
  const double last_step = shape->tail_columns ? step_time(p, shape, last_tokens, throttling) : step;

  const double limits[] = {
      steps * ((waves - 1) * step + last_step),                                    // a block's own work
      cache_bytes / (paired && rereads ? 8.2e6 : 11.1e6),                          // L2 cache
      weight_bytes / 2.98e6 * (1 + 0.076 * (1 / busy - 1) + (rereads ? 0.2 : 0)),  // memory
  };
  // Idle multiprocessors let the neighbouring kernels overlap with this one.
  const double start = 2.34 * busy + width * 1.5e-3 + (paired ? (rereads ? 1.0 : 0.7) : 0) + (rereads ? 0 : waves - 1) +
                       (shape->tall ? 0.7 : 0);
  const double end = shape->splits > 1 ? 2.1 + tokens * width * 0.19e-3 + (rereads ? weight_bytes * 6e-8 : 0)
                     : p->paired
                         ? ((waves - 1) * tile_area(shape, shape->tokens) + tile_area(shape, last_tokens)) * 3.1e-3
                         : 0;
  const double time = start + soft_maximum(limits, FFN_COUNT(limits)) + end;
  // A tail loses the overlap with the next kernel that a thin last wave allows.
  return shape->tail_columns ? time * 1.02 + 1.5 : time;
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
  ffn_wgmma_shape best;
  double best_time;
} search;

static void keep_if_faster(search *s, ffn_wgmma_shape shape) {
  const double time = microseconds(s->chip, s->product, &shape);
  if (time < s->best_time) s->best = shape, s->best_time = time;
}

static void consider(search *s, ffn_wgmma_shape shape) {
  for (shape.splits = 1; complete(s->chip, s->product, s->layout, &shape); shape.splits++) {
    // Half-width tall tiles move the most data for their work. That pays only in one wave of pairs.
    const bool one_wave = shape.unit_rows * shape.unit_columns <= s->chip->resident[shape.cluster];
    if (shape.tall && shape.width < FFN_WGMMA_MAX_WIDTH && !(one_wave && shape.pair == 2)) return;
    keep_if_faster(s, shape);
    keep_if_faster(s, with_tail(s->chip, s->product, shape));
  }
}

ffn_wgmma_shape ffn_wgmma_choose_shape(const ffn_wgmma_chip *chip, const ffn_product *product, ffn_tile_layout layout) {
  if (product->groups.experts) return grouped_shape(chip, product, layout);
  search s = {chip, product, layout, .best_time = INFINITY};
  const int64_t m = product->m;
  for (int pair = 1; pair <= 2; pair++) {
    for (int tokens = FFN_WGMMA_ROWS; tokens <= FFN_WGMMA_MAX_TOKENS; tokens += FFN_WGMMA_ROWS)
      for (int width = FFN_WGMMA_WIDTH_STEP; width <= FFN_WGMMA_MAX_WIDTH; width += FFN_WGMMA_WIDTH_STEP)
        if (m > (pair == 2 ? tokens : tokens - FFN_WGMMA_ROWS))
          consider(&s, (ffn_wgmma_shape){.tokens = tokens, .width = width, .pair = pair});
    for (int tokens = FFN_WGMMA_MAX_TOKENS; tokens >= FEWEST_TALL_TOKENS; tokens -= 8)
      for (int width = 128; width <= FFN_WGMMA_MAX_WIDTH; width *= 2)
        if ((pair == 1 || m > tokens) && even_share(m, pair * ffn_ceil_div(m, pair * tokens)) == tokens)
          consider(&s, (ffn_wgmma_shape){.tall = true, .tokens = tokens, .width = width, .pair = pair});
  }
  return s.best;
}
