#include "gpu/fp8/plan.h"

#include "core/error.h"
#include "gpu/device/token_tiles.h"
#include "gpu/fp8/parameters.h"
#include "gpu/portable/plan.h"
#include "gpu/runtime/launch.h"
#include "gpu/wgmma/given_shape.h"
#include "gpu/wgmma/maps.h"

enum {
  FEW_TOKENS = 16,  // up to these, kernels that keep x are bound by memory too, and need no launch to round it
  BAND_TILES = 16,  // tiles of tokens that run together against the same weights
  MANY_ROWS = 8,    // of tiles, beyond which an idle half of the last pair matters little
  FEWEST_SPLIT_STEPS = 4,
  PAIRED_GROUP_TOKENS = 640,  // below these, a pair's units would waste too much of a group's last one
  NEXT_BYTES = 4 << 20,       // prefetched for the next product, if that has at least eight times as many weights
  CACHED_BYTES = 24 << 20,    // half of the L2 cache

  // In cycles.
  HALF_BY_ONE_WARPGROUP = 450,  // of a step
  HALF_BY_TWO_WARPGROUPS = 560,
  EPILOGUE_OF_A_HALF = 1200,
  SPLIT = 2500,
  SPLIT_FOR_64_SUMS = 24,
};

static bool has_a_scale_a_row(const ffn_weight_view *w) { return w->block_rows == 1 && w->groups == 1; }

// Whether each quarter of a tile has one scale in each step.
static bool has_coarse_blocks(const ffn_weight_view *w, int64_t n) {
  const int64_t quarter = FFN_FP8_QUARTER * w->row_step;
  const bool in_one_block = w->first_row / w->block_rows == ffn_stored_row(w, n - 1) / w->block_rows;
  const bool aligned = w->block_rows % quarter == 0 && w->first_row % quarter < w->row_step;
  return (in_one_block || aligned) && (w->groups == 1 || w->block_columns % FFN_E4M3_RUN == 0);
}

static const char *first_row_of(const ffn_weight_view *w) {
  return (const char *)((uintptr_t)w->data + (uintptr_t)(w->first_row * w->row_stride));
}

static int64_t row_stride_of(const ffn_product *p, const ffn_weight_view *w) {
  return p->n > 1 ? w->row_stride * w->row_step : ffn_round_up(p->k, FFN_CHUNK_BYTES);
}

static bool suits_the_copy_engine(const ffn_product *p, const ffn_weight_view *w) {
  const int64_t row_stride = row_stride_of(p, w);
  const bool aligned = ((uintptr_t)first_row_of(w) | (uintptr_t)(row_stride | w->expert_stride)) % FFN_CHUNK_BYTES == 0;
  return aligned && w->column_stride == 1 && row_stride >= p->k && (p->groups.experts <= 1 || w->expert_stride > 0) &&
         ffn_max(row_stride, w->expert_stride) < FFN_MAX_COPY_STRIDE;
}

static bool suits_the_kernel(const ffn_product *p, const ffn_weight_view *w) {
  if (w->permuted || w->order.data || ffn_stored_row(w, p->n - 1) > INT32_MAX) return false;
  return (has_a_scale_a_row(w) || has_coarse_blocks(w, p->n)) && suits_the_copy_engine(p, w);
}

bool ffn_fp8_may_accept(const ffn_context *context, const ffn_product *p) {
  const bool all_fp8 = p->weight[0].format.code == FFN_FORMAT_FP8 && ffn_last_weight(p)->format.code == FFN_FORMAT_FP8;
  return all_fp8 && p->may_quantize_x && p->x_dtype != FFN_FLOAT32 && context->max_tier == FFN_TIER_SM90;
}

bool ffn_fp8_accepts(const ffn_product *p) {
  if (!p->batch_invariant && ffn_tokens_to_expect(p) <= FEW_TOKENS) return false;
  if (p->k == 0 || p->k % 2 || ffn_max(ffn_max(p->m, p->n), p->k) > FFN_MAX_TILED_SIZE) return false;
  if (p->groups.experts && p->m * ffn_ceil_div(p->k, FFN_E4M3_RUN) > UINT32_MAX) return false;  // as a gather counts
  return suits_the_kernel(p, &p->weight[0]) && suits_the_kernel(p, ffn_last_weight(p));
}

ffn_status ffn_run_narrow(const ffn_context *context, const char *name, const ffn_narrowing *job) {
  const int64_t chunks = job->rows * job->to.code_stride / FFN_CHUNK_ELEMENTS;
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_narrow_kernel(job->dtype),
                                 .blocks = ffn_ceil_div(chunks, FFN_NARROW_THREADS * FFN_NARROW_BATCH),
                                 .threads = FFN_NARROW_THREADS,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}

ffn_status ffn_run_narrow_norm(const ffn_context *context, const char *name, const ffn_normalizing *job) {
  return ffn_run_normalize(context, name, ffn_narrow_norm_kernel, job);
}

// The copy engine takes two codes as one 16-bit element, so that a stage is the same boxes as in the wgmma kernel.
static bool map_operands(const ffn_product *p, ffn_wgmma_plan *tiles) {
  const int64_t x_pairs = p->narrow_x.code_stride / 2;
  const matrices x = {p->narrow_x.codes, x_pairs, p->m, x_pairs, 1, 0};
  bool mapped = p->groups.experts || map_operand(&tiles->x, x, false, 1, tiles->body.tile_tokens);
  for (int i = 0; i < ffn_weight_count(p); i++) {
    const ffn_weight_view *w = &p->weight[i];
    const int64_t row_pairs = row_stride_of(p, w) / 2, experts = ffn_max(p->groups.experts, 1);
    const matrices all = {first_row_of(w), p->k / 2, p->n, row_pairs, experts, w->expert_stride / 2};
    mapped &= map_operand(&tiles->weight[i], all, false, 1, tiles->tile_outputs);
  }
  return mapped;
}

typedef struct {
  int tokens, halves, pair, splits;
} shape;

static int steps_of(const ffn_product *p) { return (int)ffn_ceil_div(p->k, FFN_E4M3_RUN); }

static int outputs_of(const ffn_product *p, shape s) { return s.halves * FFN_FP8_HALF / ffn_weight_count(p); }

static ffn_wgmma_grid grid_of(const ffn_product *p, shape s) {
  const int64_t rows = ffn_ceil_div(ffn_tokens_to_expect(p), (int64_t)s.tokens * s.pair);
  const int64_t columns = ffn_ceil_div(p->n, outputs_of(p, s));
  return (ffn_wgmma_grid){s.tokens, (int)rows, (int)columns, (int)(rows * columns)};
}

static bool can_run(const ffn_wgmma_chip *chip, const ffn_product *p, shape s) {
  const int cluster = s.pair * s.splits;
  if (cluster > FFN_WGMMA_MAX_CLUSTER || chip->resident[cluster] == 0) return false;
  const bool one_wave = grid_of(p, s).units <= chip->resident[cluster];
  return s.splits == 1 || (!p->batch_invariant && one_wave && s.splits * FEWEST_SPLIT_STEPS <= steps_of(p));
}

static int64_t cycles_of(const ffn_wgmma_chip *chip, const ffn_product *p, shape s) {
  const int64_t waves = ffn_ceil_div(grid_of(p, s).units, chip->resident[s.pair * s.splits]);
  const int64_t half = s.tokens == FFN_WGMMA_ROWS ? HALF_BY_ONE_WARPGROUP : HALF_BY_TWO_WARPGROUPS;
  const int64_t tile = s.halves * (ffn_ceil_div(steps_of(p), s.splits) * half + EPILOGUE_OF_A_HALF);
  const int64_t sums = ffn_min(p->m, s.tokens) * s.halves * FFN_FP8_HALF;
  return waves * tile + (s.splits > 1 ? SPLIT + sums / 64 * SPLIT_FOR_64_SUMS : 0);
}

// Pairs halve what the weights ask of the L2 cache. That is not worth many idle blocks.
static shape paired_if_possible(const ffn_wgmma_chip *chip, const ffn_product *p, shape s) {
  const int64_t rows = ffn_ceil_div(ffn_tokens_to_expect(p), s.tokens);
  const bool pays =
      p->groups.experts ? ffn_tokens_to_expect(p) >= PAIRED_GROUP_TOKENS : rows % 2 == 0 || rows > MANY_ROWS;
  const shape paired = {s.tokens, s.halves, 2, s.splits};
  return pays && can_run(chip, p, paired) ? paired : s;
}

// Smaller tiles move more bytes for their work, so they are only for products of one wave.
static shape choose_shape(const ffn_wgmma_chip *chip, const ffn_product *p) {
  const shape largest = {p->m <= FFN_WGMMA_ROWS && !p->groups.experts ? FFN_WGMMA_ROWS : FFN_FP8_MAX_TOKENS, 2, 1, 1};
  shape best = largest;
  if (p->groups.experts || grid_of(p, largest).units > chip->resident[1]) return paired_if_possible(chip, p, best);
  for (shape s = largest; s.tokens >= FFN_WGMMA_ROWS; s.tokens /= 2)
    for (s.halves = 2; s.halves >= ffn_weight_count(p); s.halves--)
      for (s.splits = 1; can_run(chip, p, s); s.splits++)
        if (cycles_of(chip, p, s) < cycles_of(chip, p, best)) best = s;
  return paired_if_possible(chip, p, best);
}

static void plan_shared_memory(const ffn_wgmma_chip *chip, shape s, ffn_wgmma_plan *tiles) {
  const int warps_bytes = 4 * tiles->warpgroups * FFN_FP8_STAGING, factors_bytes = sizeof(ffn_fp8_factors);
  const int room = chip->shared_bytes - warps_bytes - FFN_WGMMA_BARRIER_BYTES - (int)sizeof(ffn_group_table);
  tiles->stage_bytes = (s.tokens + s.halves * FFN_FP8_HALF) * FFN_E4M3_RUN;
  tiles->stages = room / (tiles->stage_bytes + factors_bytes);
  tiles->staging_bytes = tiles->stages * factors_bytes + warps_bytes;
}

static ffn_wgmma_plan plan_tiles(const ffn_wgmma_chip *chip, const ffn_product *p, shape s) {
  ffn_wgmma_plan tiles = {.pair = s.pair,
                          .tile_outputs = outputs_of(p, s),
                          .warpgroups = s.tokens / FFN_WGMMA_ROWS,
                          .steps = steps_of(p),
                          .splits = s.splits,
                          .body = grid_of(p, s),
                          .band = BAND_TILES / s.pair};
  tiles.evicts_weights_first = tiles.body.rows <= 2 && p->m * (p->k + p->n) <= CACHED_BYTES;
  if (!p->groups.experts && p->m <= s.tokens && p->next.n * p->n >= 8 * NEXT_BYTES)
    tiles.next = ffn_plan_next_rows(p, NEXT_BYTES);
  ffn_divide_steps(&tiles, 1);
  plan_shared_memory(chip, s, &tiles);
  return tiles;
}

static ffn_fp8_scaling scaling_of(const ffn_weight_view *w) {
  const int64_t block_steps = w->groups == 1 ? INT32_MAX : w->block_columns / FFN_E4M3_RUN;
  const bool by_row = has_a_scale_a_row(w);
  return (ffn_fp8_scaling){by_row, (uint32_t)ffn_min(w->block_rows, UINT32_MAX), (uint32_t)block_steps,
                           by_row ? w->row_step * w->scales.row_stride : 0};
}

// Or none.
static bool has_residual_like_out(const ffn_product *p) {
  const ffn_addend *r = &p->residual;
  return !r->data || (r->dtype == p->out_dtype && r->column_stride == 1 && ffn_runs_aligned(r->data, r->row_stride));
}

ffn_status ffn_run_fp8(const ffn_context *context, const char *name, const ffn_product *p) {
  const ffn_wgmma_chip chip = ffn_wgmma_chip_of(context);
  const shape s = choose_shape(&chip, p);
  ffn_fp8_plan plan = {.tiles = plan_tiles(&chip, p, s),
                       .scaling = {scaling_of(&p->weight[0]), scaling_of(ffn_last_weight(p))},
                       .halves = s.halves,
                       .stores_lines = p->out_dtype != FFN_FLOAT32 && p->n % FFN_CHUNK_ELEMENTS == 0 &&
                                       ffn_runs_aligned(p->out, p->out_stride) && has_residual_like_out(p)};
  plan.has_columns =
      plan.scaling[0].by_row || plan.scaling[1].by_row || p->bias[0].data || p->bias[1].data || p->alpha != 1;
  if (!map_operands(p, &plan.tiles))
    return ffn_fail(FFN_DEVICE_ERROR, "could not describe an operand to the GPU's copy engine");

  const ffn_wgmma_grid grid = plan.tiles.body;
  const int cluster = plan.tiles.pair * plan.tiles.splits;
  const int64_t units = ffn_token_tiles(p, grid.tile_tokens * plan.tiles.pair) * grid.columns;
  int64_t clusters = ffn_min(units, chip.resident[cluster]);
  // A last wave that few blocks take part in would leave memory idle. With groups, the kernel evens out the waves.
  if (!p->groups.experts && grid.rows == 1) clusters = ffn_ceil_div(units, ffn_ceil_div(units, clusters));
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_fp8_kernel(p->groups.experts),
                                 .blocks = clusters * cluster,
                                 .threads = FFN_FP8_THREADS,
                                 .shared_bytes = chip.shared_bytes,
                                 .cluster = cluster,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){p, &plan});
}
