#include "gpu/wgmma_shape.h"

#include <math.h>

// Works out the rest of a shape. False if the kernel cannot run it.
static bool complete(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_tile_layout layout, ffn_wgmma_shape *shape) {
  const int tile_tokens = shape->warpgroups * FFN_WGMMA_ROWS;
  const int squares_multiple = p->gated && !layout.interleaved ? 128 : 64;
  if (shape->warpgroups > ffn_wgmma_max_warpgroups(shape->width)) return false;
  if (layout.weight_transposed && shape->width % squares_multiple != 0) return false;

  shape->cluster = shape->splits * shape->pair;
  shape->unit_rows = ffn_ceil_div(p->m, (int64_t)tile_tokens * shape->pair);
  shape->unit_columns = ffn_ceil_div(p->n * ffn_weight_count(p), shape->width);
  if (shape->cluster > FFN_WGMMA_MAX_CLUSTER || chip->resident[shape->cluster] == 0) return false;
  const bool one_wave = shape->unit_rows * shape->unit_columns <= chip->resident[shape->cluster];
  if (shape->splits > 1 && (!one_wave || shape->splits > p->k / FFN_TILE_DEPTH)) return false;

  const int staging = shape->splits > 1 ? 0 : 4 * shape->warpgroups * FFN_WGMMA_WARP_STAGING;
  const int ring_bytes = chip->shared_bytes - 1024 - staging - 16 * FFN_WGMMA_MAX_STAGES;  // alignment and barriers
  shape->stages = (int)ffn_min(ring_bytes / ((tile_tokens + shape->width) * FFN_TILE_DEPTH * 2), FFN_WGMMA_MAX_STAGES);
  return true;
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

// The constants are fitted to the times of every shape on an H100, for layers from 576 × 1536 to 8192 × 28672 and 17
// to 4099 tokens. There the shape chosen is on average 2% slower than the best.
static double microseconds(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_wgmma_shape *shape) {
  const int64_t units = shape->unit_rows * shape->unit_columns, resident = chip->resident[shape->cluster];
  const double waves = (double)ffn_ceil_div(units, resident);
  const double steps = waves * (double)ffn_ceil_div(p->k, (int64_t)FFN_TILE_DEPTH * shape->splits);
  const double busy = (double)(ffn_min(units, resident) * shape->cluster) / chip->resident[1];  // share of the chip
  const double tokens = (double)ffn_min(p->m, (int64_t)shape->warpgroups * FFN_WGMMA_ROWS), width = shape->width;
  const double weight_bytes = 2.0 * (double)p->n * (double)p->k * ffn_weight_count(p);
  const double cache_bytes =
      weight_bytes * (double)shape->unit_rows + 2.0 * (double)p->m * (double)p->k * (double)shape->unit_columns;
  const bool rereads = shape->unit_rows > 1, paired = shape->pair == 2;

  const double limits[] = {
      steps * shape->warpgroups * width * 1.23e-3,                                 // tensor cores
      steps * 1.21 / (shape->stages - 1),                                          // latency, over the ring's depth
      steps * (0.11 + (tokens + width) * 0.23e-3),                                 // copy engine
      cache_bytes / (paired && rereads ? 8.2e6 : 11.1e6),                          // L2 cache
      weight_bytes / 2.98e6 * (1 + 0.076 * (1 / busy - 1) + (rereads ? 0.2 : 0)),  // memory
  };
  // Idle multiprocessors let the neighbouring kernels overlap with this one.
  const double start = 2.34 * busy + width * 1.5e-3 + (paired ? (rereads ? 1.0 : 0.7) : 0) + (rereads ? 0 : waves - 1);
  const double end = shape->splits > 1 ? 2.1 + tokens * width * 0.19e-3
                     : p->gated        ? waves * shape->warpgroups * width * 3.1e-3
                                       : 0;
  return start + soft_maximum(limits, FFN_COUNT(limits)) + end;
}

ffn_wgmma_shape ffn_wgmma_choose_shape(const ffn_wgmma_chip *chip, const ffn_product *product, ffn_tile_layout layout) {
  ffn_wgmma_shape best = {0}, shape = {0};
  double best_time = INFINITY;
  for (shape.warpgroups = 1; shape.warpgroups <= ffn_min(ffn_ceil_div(product->m, FFN_WGMMA_ROWS), 3);
       shape.warpgroups++)
    for (shape.pair = 1; shape.pair <= (product->m > (int64_t)shape.warpgroups * FFN_WGMMA_ROWS ? 2 : 1); shape.pair++)
      for (shape.width = FFN_WGMMA_WIDTH_STEP; shape.width <= FFN_WGMMA_MAX_WIDTH; shape.width += FFN_WGMMA_WIDTH_STEP)
        for (shape.splits = 1; complete(chip, product, layout, &shape); shape.splits++) {
          const double time = microseconds(chip, product, &shape);
          if (time < best_time) best = shape, best_time = time;
        }
  return best;
}
