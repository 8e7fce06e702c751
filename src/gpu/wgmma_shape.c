#include "gpu/wgmma_shape.h"

#include <math.h>
#include "gpu/plans.h"

static int stage_bytes(const ffn_wgmma_shape *shape) {
  return (shape->warpgroups * FFN_WGMMA_ROWS + shape->width) * FFN_TILE_DEPTH * 2;
}

// Works out the rest of a shape. False if the kernel cannot run it.
static bool complete(const ffn_wgmma_chip *chip, const ffn_product *p, ffn_tile_layout layout, ffn_wgmma_shape *shape) {
  if (shape->warpgroups > ffn_wgmma_max_warpgroups(shape->width)) return false;
  const int squares_multiple = p->gated && !layout.interleaved ? 128 : 64;
  if (layout.weight_transposed && shape->width % squares_multiple != 0) return false;

  shape->cluster = shape->splits * (shape->sharing == FFN_SHARE_NOTHING ? 1 : 2);
  shape->unit_rows =
      ffn_ceil_div(p->m, (int64_t)shape->warpgroups * FFN_WGMMA_ROWS * (shape->sharing == FFN_SHARE_WEIGHTS ? 2 : 1));
  shape->unit_columns =
      ffn_ceil_div(p->n * ffn_weight_count(p), (int64_t)shape->width * (shape->sharing == FFN_SHARE_X ? 2 : 1));
  if (shape->cluster > FFN_WGMMA_MAX_CLUSTER || chip->resident[shape->cluster] == 0) return false;
  if (shape->splits > 1 && (shape->unit_rows * shape->unit_columns > chip->resident[shape->cluster] ||
                            shape->splits > p->k / FFN_TILE_DEPTH))
    return false;

  const int staging = shape->splits > 1 ? 0 : 4 * shape->warpgroups * FFN_WGMMA_WARP_STAGING;
  const int fixed = 1024 + staging + 16 * FFN_WGMMA_MAX_STAGES;  // alignment, staging and barriers
  shape->stages = (int)ffn_min((chip->shared_bytes - fixed) / stage_bytes(shape), FFN_WGMMA_MAX_STAGES);
  shape->shared_bytes = fixed + shape->stages * stage_bytes(shape);
  return true;
}

static double eighth_power(double value) { return value * value * value * value * value * value * value * value; }

// The main loop takes about as long as the slowest of four things. The constants are a least-squares fit to the times
// of every shape on an H100, over the layers of seven models and 32 to 2048 tokens.
static double microseconds(const ffn_wgmma_chip *chip, const ffn_product *p, const ffn_wgmma_shape *shape) {
  const double waves = (double)ffn_ceil_div(shape->unit_rows * shape->unit_columns, chip->resident[shape->cluster]);
  const double steps = waves * (double)ffn_ceil_div(p->k, (int64_t)FFN_TILE_DEPTH * shape->splits);
  const double tokens = (double)ffn_min(p->m, (int64_t)shape->warpgroups * FFN_WGMMA_ROWS);
  const double weight_bytes = 2.0 * (double)p->n * (double)p->k * ffn_weight_count(p),
               x_bytes = 2.0 * (double)p->m * (double)p->k;
  const double stage_rows =
      tokens / (shape->sharing == FFN_SHARE_X ? 2 : 1) + shape->width / (shape->sharing == FFN_SHARE_WEIGHTS ? 2.0 : 1);

  const double tensor_cores = steps * fmax(shape->warpgroups * shape->width * 1.17e-3, 0.17);
  const double memory = weight_bytes / 2.85e6;
  const double l2_cache = (weight_bytes * (double)shape->unit_rows + x_bytes * (double)shape->unit_columns) / 6.35e6;
  const double copy_engine = steps * stage_rows * 1.05e-3;
  const double main_loop = sqrt(sqrt(
      sqrt(eighth_power(tensor_cores) + eighth_power(memory) + eighth_power(l2_cache) + eighth_power(copy_engine))));

  const double epilogue =
      shape->splits > 1 ? 1.3 + tokens * shape->width * 2.1e-4 : waves * shape->warpgroups * shape->width * 3e-3;
  return main_loop + epilogue + (shape->sharing == FFN_SHARE_NOTHING ? 0 : 0.7);
}

ffn_wgmma_shape ffn_wgmma_choose_shape(const ffn_wgmma_chip *chip, const ffn_product *product, ffn_tile_layout layout) {
  ffn_wgmma_shape best = {0}, shape = {0};
  if (KNOB("WIDTH", 0)) {
    shape = (ffn_wgmma_shape){.warpgroups = KNOB("WG", 2),
                              .width = KNOB("WIDTH", 0),
                              .splits = KNOB("SPLITS", 1),
                              .sharing = KNOB("SHARE", 0)};
    return complete(chip, product, layout, &shape) ? shape : best;
  }
  double best_time = INFINITY;
  for (shape.warpgroups = 1; shape.warpgroups <= 3; shape.warpgroups++)
    for (shape.width = FFN_WGMMA_WIDTH_STEP; shape.width <= FFN_WGMMA_MAX_WIDTH; shape.width += FFN_WGMMA_WIDTH_STEP)
      for (shape.sharing = FFN_SHARE_NOTHING; shape.sharing <= FFN_SHARE_X; shape.sharing++)
        for (shape.splits = 1; shape.splits <= FFN_WGMMA_MAX_SPLITS; shape.splits++) {
          if (!complete(chip, product, layout, &shape)) break;  // nor would more splits fit
          const double time = microseconds(chip, product, &shape);
          if (time < best_time) best = shape, best_time = time;
        }
  return best;
}
