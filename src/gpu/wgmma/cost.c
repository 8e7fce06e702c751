#include "gpu/wgmma/cost.h"

#include <math.h>

#include "gpu/device/caching.h"

#define STREAMED_COST(name, streamed, cached) streamed,
#define CACHED_COST(name, streamed, cached) cached,

const ffn_wgmma_costs *ffn_wgmma_costs_for(const ffn_product *p) {
  static const ffn_wgmma_costs streamed = {FFN_WGMMA_COSTS(STREAMED_COST)}, cached = {FFN_WGMMA_COSTS(CACHED_COST)};
  return ffn_streams_weights(p) ? &streamed : &cached;
}

enum { MANY_WAVES = 8, EASY_BYTES_PER_CYCLE = 11 };

typedef struct {
  const ffn_wgmma_costs *costs;
  const ffn_wgmma_chip *chip;
  const ffn_product *product;
  const ffn_wgmma_shape *shape;
  double waves, busy;  // the second is a share of the chip
  double weight_bytes;
  bool rereads, paired, x_straddles, weights_straddle;
  int last_tokens;  // of a tile in the last wave
} estimate;

// Like the largest of the values, but a little more where others come close to it.
static double soft_maximum(const double *values, int count) {
  double sum = 0;
  for (int i = 0; i < count; i++) {
    const double square = values[i] * values[i];
    sum += square * square * square * square;
  }
  return sqrt(sqrt(sqrt(sum)));
}

static double tile_area(const estimate *e, int tokens) {
  return (tokens + (e->shape->tall ? e->costs->tall_handicap_tokens : 0)) * e->shape->width / FFN_WGMMA_ROWS;
}

// Each of these is in microseconds. This is one step of a tile, if the caches keep up.
static double step_time(const estimate *e, int tokens) {
  const ffn_wgmma_costs *costs = e->costs;
  const double throttling = e->rereads && !e->paired && e->waves > MANY_WAVES ? 1 + costs->throttling_share : 1;
  const double x_rows = (double)ffn_min(e->product->m, tokens), rows = x_rows + e->shape->width;
  const double straddling_rows =
      e->x_straddles * x_rows + e->weights_straddle * e->shape->width / (double)e->shape->pair;
  const double copying = costs->copy_cycles_per_step + rows * costs->copy_cycles_per_row;
  const double limits[] = {
      tile_area(e, tokens) * costs->tensor_cycles_per_area * throttling / e->chip->clock_mhz,
      costs->load_latency_us / (e->shape->stages - 1),
      (copying + straddling_rows * costs->straddling_cycles_per_row) / e->chip->clock_mhz,
  };
  return soft_maximum(limits, FFN_COUNT(limits));
}

static double block_time(const estimate *e) {
  const double steps = (double)ffn_ceil_div(e->product->k, (int64_t)FFN_TILE_DEPTH * e->shape->splits);
  const double step = step_time(e, e->shape->tokens);
  return steps * ((e->waves - 1) * step + (e->shape->tail_columns ? step_time(e, e->last_tokens) : step));
}

static double cache_time(const estimate *e) {
  const ffn_wgmma_costs *costs = e->costs;
  const ffn_wgmma_shape *shape = e->shape;
  const double columns = (double)shape->unit_columns;
  const double tail_readings = (double)((shape->tail_rows - shape->unit_rows) * shape->tail_columns) / columns;
  const double x_bytes = (double)(e->product->m * e->product->k * ffn_dtype_bytes(e->product->x_dtype));
  const double weight_readings =
      ((double)shape->unit_rows + tail_readings) * (1 + e->weights_straddle * costs->straddling_weight_share);
  const double bytes =
      e->weight_bytes * weight_readings + x_bytes * columns * (1 + e->x_straddles * costs->straddling_x_share);
  double rate = e->paired && e->rereads ? costs->paired_cache_bytes_per_cycle : costs->cache_bytes_per_cycle;
  if (e->x_straddles || e->weights_straddle) rate = costs->straddling_cache_bytes_per_cycle;
  return bytes / rate / e->chip->clock_mhz;
}

// The more that memory offers each multiprocessor, the less can the busy ones make up for an idle one.
static double memory_time(const estimate *e) {
  const ffn_wgmma_costs *costs = e->costs;
  const double offered = e->chip->memory_bytes_per_us / e->chip->clock_mhz / e->chip->resident[1];
  const double strain = fmin(fmax(offered - EASY_BYTES_PER_CYCLE, 1), EASY_BYTES_PER_CYCLE);
  const double idleness = strain * (1 / e->busy - 1);
  const double losses = costs->idle_memory_share * idleness + (e->rereads ? costs->reread_memory_share : 0);
  return e->weight_bytes / (costs->memory_share * e->chip->memory_bytes_per_us) * (1 + losses);
}

static double start_time(const estimate *e) {
  const ffn_wgmma_costs *costs = e->costs;
  double time = costs->launch_us + costs->start_us * e->busy;
  time += costs->start_us_per_row * e->shape->width + costs->start_us_per_token * e->shape->tokens;
  if (e->paired) time += e->rereads ? costs->reread_pair_start_us : costs->pair_start_us;
  if (!e->rereads) time += costs->wave_start_us * (e->waves - 1);
  if (e->shape->tall) time += costs->tall_start_us;
  return time;
}

static double split_time(const estimate *e) {
  const ffn_wgmma_costs *costs = e->costs;
  const double sums = (double)(ffn_min(e->product->m, e->shape->tokens) * e->shape->width);
  const double time = costs->split_us + sums * costs->split_cycles_per_sum / e->chip->clock_mhz;
  return time + (e->rereads ? costs->reread_split_share * e->weight_bytes / e->chip->memory_bytes_per_us : 0);
}

static double stored_split_time(const estimate *e) {
  const double bytes =
      (double)(e->shape->splits * ffn_split_bytes(e->product, e->shape->unit_columns, e->shape->width));
  return e->costs->stored_split_us + bytes / e->costs->stored_bytes_per_cycle / e->chip->clock_mhz;
}

static double end_time(const estimate *e) {
  if (e->shape->stores_splits) return stored_split_time(e);
  if (e->shape->splits > 1) return split_time(e);
  const ffn_product *p = e->product;
  const int last_tokens = e->shape->tall ? (int)ffn_min(e->last_tokens, p->m) : e->last_tokens;
  const double area = (e->waves - 1) * tile_area(e, e->shape->tokens) + tile_area(e, last_tokens);
  double cycles = p->activates ? e->costs->activation_cycles_per_area : e->costs->store_cycles_per_area;
  if (p->paired) cycles = e->costs->gate_cycles_per_area;
  return area * cycles / e->chip->clock_mhz;
}

static bool straddles(int64_t row_stride, int64_t column_stride) {
  return ffn_straddles_lines(column_stride == 1 ? row_stride : column_stride);
}

double ffn_wgmma_microseconds(const ffn_wgmma_costs *costs, const ffn_wgmma_chip *chip, const ffn_product *p,
                              const ffn_wgmma_shape *shape) {
  const int64_t units = shape->unit_rows * shape->unit_columns * (shape->stores_splits ? shape->splits : 1);
  const int64_t resident = chip->resident[shape->cluster];
  const estimate e = {.costs = costs,
                      .chip = chip,
                      .product = p,
                      .shape = shape,
                      .waves = (double)ffn_ceil_div(units, resident),
                      .busy = (double)(ffn_min(units, resident) * shape->cluster) / chip->resident[1],
                      .weight_bytes = (double)ffn_weight_bytes(p),
                      .rereads = shape->unit_rows > 1,
                      .paired = shape->pair == 2,
                      .x_straddles = straddles(p->x.row_stride, p->x.column_stride),
                      .weights_straddle = straddles(p->weight[0].row_stride, p->weight[0].column_stride),
                      .last_tokens = shape->tail_columns ? shape->tail_tokens : shape->tokens};
  const double limits[] = {block_time(&e), cache_time(&e), memory_time(&e)};
  const double time = start_time(&e) + soft_maximum(limits, FFN_COUNT(limits)) + end_time(&e);
  return shape->tail_columns ? time * (1 + costs->tail_share) + costs->tail_us : time;
}
