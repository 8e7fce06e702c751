#include "gpu/general/plan.h"

#include <math.h>

#include "core/error.h"
#include "gpu/device/token_tiles.h"
#include "gpu/general/parameters.h"
#include "gpu/runtime/launch.h"
#include "gpu/splits/plan.h"

enum {
  MOST_ROW_WARPS = 4,
  MOST_DEPTH = 256,  // so that a line has fewer chunks than there are producers
  GOOD_STAGES = 4,
  FEWEST_STAGES = 2,
  PRODUCTS_OF_PLANES = 6,

  LONG_K = 20480,  // for each tile
  LONG_K_IN_PLANES = 4096,
  FEW_ROWS_IN_PLANES = 1024,
  FEW_TILES = 8,
};

// In cycles, or in bytes a cycle.
static const double STAGE_CYCLES = 150, TILE_CYCLES = 1500, PARKING_CYCLES = 1300;
static const double STEP_CYCLES = 88, TOKEN_CYCLES = 5.5;
static const double ROUND_CYCLES = 1300, ROUND_CYCLES_IN_PLANES = 3200;
static const double SPLIT_CYCLES = 3500, EACH_SPLIT_CYCLES = 60;
static const double BLOCK_BYTES = 28, CHIP_BYTES = 1800;

static ffn_dtype weight_dtype(const ffn_product *p) { return ffn_native_dtype(p->weight[0].format); }

static bool has_lines(int64_t row_stride, int64_t column_stride) {
  return row_stride >= 0 && column_stride >= 0 && (row_stride == 1 || column_stride == 1);
}

bool ffn_general_accepts(const ffn_product *p) {
  if (!ffn_suits_tensor_cores(p) && !ffn_suits_planes(p)) return false;
  if (p->k == 0 || ffn_max(ffn_max(p->m, p->n), p->k) > FFN_MAX_TILED_SIZE) return false;
  for (const ffn_weight_view *w = p->weight; w <= ffn_last_weight(p); w++)
    if (!has_lines(w->row_stride, w->column_stride) || w->expert_stride < 0) return false;
  const bool can_gather =
      p->x.column_stride == 1 && p->x.row_stride * ffn_dtype_bytes(p->x_dtype) % FFN_CHUNK_BYTES == 0;
  return has_lines(p->x.row_stride, p->x.column_stride) && (can_gather || !p->groups.experts);
}

bool ffn_general_is_best(const ffn_product *p) {
  const int64_t tiles = ffn_ceil_div(p->m, FFN_GENERAL_MOST_TOKENS) * ffn_ceil_div(ffn_weight_rows(p), 64);
  const bool ring_would_do = p->m <= 2 && ffn_weight_rows(p) >= 128;
  // With few rows, most of each of the ring's products is wasted. In planes, that bounds it.
  const bool wastes_planes =
      ffn_suits_planes(p) && ffn_may_split(p) && ffn_weight_rows(p) <= FEW_ROWS_IN_PLANES && p->k >= LONG_K_IN_PLANES;
  const bool needs_many_splits = ffn_is_slender(p) && tiles <= FEW_TILES && p->k >= LONG_K * tiles && !ring_would_do;
  return (wastes_planes || needs_many_splits) && ffn_general_accepts(p);
}

// ---- Stages ----

static ffn_panel panel_of(ffn_operand matrix, ffn_dtype dtype, int64_t rows, int64_t k) {
  const int64_t bytes = ffn_dtype_bytes(dtype);
  const bool transposed = matrix.column_stride != 1;
  return (ffn_panel){
      .begin = matrix.data,
      .end = ffn_element(matrix.data, dtype, (rows - 1) * matrix.row_stride + (k - 1) * matrix.column_stride + 1),
      .row_bytes = matrix.row_stride * bytes,
      .input_bytes = matrix.column_stride * bytes,
      .line_bytes = (transposed ? matrix.column_stride : matrix.row_stride) * bytes,
      .element_bytes = (int)bytes,
      .transposed = transposed};
}

// Of the start of every line.
static bool is_aligned(const ffn_panel *panel, int bytes) {
  return ((uintptr_t)panel->begin | (uintptr_t)(panel->line_bytes | panel->expert_bytes)) % (unsigned)bytes == 0;
}

static void describe_operands(const ffn_product *p, ffn_general_plan *plan) {
  for (int half = 0; half < 2; half++) {
    const ffn_weight_view *w = &p->weight[p->paired ? half : 0];
    ffn_panel *panel = &plan->panels[half];
    *panel = panel_of((ffn_operand){w->data, w->row_stride, w->column_stride}, weight_dtype(p), p->n, p->k);
    panel->expert_bytes = p->groups.experts > 1 ? w->expert_stride * panel->element_bytes : 0;
    panel->end += (p->groups.experts - 1) * panel->expert_bytes;
  }
  plan->panels[FFN_X_PANEL] = panel_of(p->x, p->x_dtype, p->m / p->groups.rows_per_x, p->k);
  plan->in_words = true;
  for (int i = 0; i < FFN_PANELS; i++) plan->in_words &= !plan->panels[i].transposed && is_aligned(&plan->panels[i], 4);
  plan->pairs_apart = ffn_suits_planes(p) && !plan->panels[0].transposed;
}

static void lay_out_stage(ffn_general_plan *plan, int depth) {
  plan->depth = depth;
  plan->stage_bytes = 0;
  for (int i = 0; i < FFN_PANELS; i++) {
    ffn_panel *panel = &plan->panels[i];
    const int rows = i == FFN_X_PANEL ? plan->token_warps * plan->warp_tokens : ffn_general_half_width(plan);
    const uint32_t chunks = (uint32_t)((panel->transposed ? rows : depth) * panel->element_bytes / FFN_CHUNK_BYTES);
    panel->offset = (uint32_t)plan->stage_bytes;
    panel->pitch = (chunks + 1) * FFN_CHUNK_BYTES;
    panel->chunks = chunks + !is_aligned(panel, FFN_CHUNK_BYTES);
    plan->stage_bytes += (panel->transposed ? depth : rows) * (int)panel->pitch;
  }
}

// The deepest of which enough fit, or false if the warps cannot each have a step.
static bool plan_stages(const ffn_product *p, ffn_general_plan *plan, int ring_bytes) {
  const int step = plan->in_warpgroups ? ffn_general_round(ffn_suits_planes(p)) : FFN_GENERAL_STEP;
  const int turn = step * plan->input_warps;
  int depth = turn;
  lay_out_stage(plan, depth);
  const int one_turn = plan->stage_bytes;
  // A power of two, so that a run ends with a stage.
  while (!plan->in_warpgroups && depth < ffn_min(plan->split_inputs, MOST_DEPTH) &&
         2 * depth / turn * one_turn * GOOD_STAGES <= ring_bytes)
    depth *= 2;
  if (!plan->in_warpgroups && p->k < depth) depth = (int)ffn_round_up(p->k, FFN_GENERAL_STEP);
  lay_out_stage(plan, depth);
  plan->stages = (int)ffn_min(ring_bytes / plan->stage_bytes, FFN_GENERAL_MAX_STAGES);
  return plan->stages >= FEWEST_STAGES;
}

static void plan_copies(const ffn_product *p, ffn_general_plan *plan) {
  int64_t margin = 0;  // the last inputs, which are copied with care
  for (ffn_panel *panel = plan->panels; panel < plan->panels + FFN_PANELS; panel++) {
    panel->lines_at_once = FFN_GENERAL_PRODUCERS / panel->chunks;
    panel->by_chunks = (uint32_t)ffn_ceil_div(1 << 16, panel->chunks);
    panel->target_step = panel->lines_at_once * panel->pitch;
    panel->source_step = panel->lines_at_once * panel->line_bytes;
    if ((uintptr_t)panel->begin % FFN_CHUNK_BYTES) plan->safe_from = 1;
    if (panel->transposed)
      margin = ffn_max(margin, panel->line_bytes ? ffn_ceil_div(panel->pitch, panel->line_bytes) : p->k);
    else if (!is_aligned(panel, FFN_CHUNK_BYTES))
      margin = ffn_max(margin, FFN_CHUNK_ELEMENTS);
  }
  plan->safe_until = (int)(p->k - margin);
}

// ---- The choice of a tile ----

static int64_t count_tiles(const ffn_product *p, const ffn_general_plan *plan) {
  return ffn_token_tiles(p, plan->token_warps * plan->warp_tokens) * plan->tiles * plan->splits;
}

static void split_into(const ffn_product *p, ffn_general_plan *plan, int64_t splits) {
  const int64_t multiple = (int64_t)FFN_GENERAL_STEP * ffn_max(plan->input_warps, 4);
  plan->split_inputs = (int)ffn_round_up(ffn_ceil_div(p->k, splits), multiple);
  plan->splits = (uint32_t)ffn_ceil_div(p->k, plan->split_inputs);
}

static double cycles_to_multiply_a_stage(const ffn_product *p, const ffn_general_plan *plan) {
  const int passes = ffn_suits_planes(p) ? PRODUCTS_OF_PLANES : plan->in_words ? 1 : 2;  // reading halves takes as long
  if (plan->in_warpgroups) return ffn_suits_planes(p) ? ROUND_CYCLES_IN_PLANES : ROUND_CYCLES * (1 + passes) / 2;
  const int steps = (int)ffn_ceil_div(plan->depth / FFN_GENERAL_STEP, plan->input_warps);
  return steps * passes * (STEP_CYCLES + plan->warp_tokens * TOKEN_CYCLES);
}

// The producers go on while the consumers finish a tile.
static double cycles_of(const ffn_product *p, const ffn_general_plan *plan, int multiprocessors) {
  const double stages = (double)ffn_ceil_div(ffn_min(plan->split_inputs, p->k), plan->depth);
  const double parkings = (double)ffn_ceil_div(ffn_min(p->m, plan->warp_tokens), FFN_GENERAL_FEW_TOKENS);
  const double multiplying = STAGE_CYCLES + cycles_to_multiply_a_stage(p, plan);
  const double copying = STAGE_CYCLES + plan->stage_bytes / BLOCK_BYTES;
  const double finishing = TILE_CYCLES + parkings * PARKING_CYCLES;
  const double rounds = (double)ffn_ceil_div(count_tiles(p, plan), multiprocessors);
  const double cycles =
      rounds * fmax(stages * multiplying + finishing, stages * copying) + fmin(copying, multiplying + finishing);
  if (plan->splits == 1) return cycles;
  const double split_bytes = (double)ffn_split_bytes(p, plan->tiles, 2 * ffn_general_half_width(plan));
  return cycles + SPLIT_CYCLES + plan->splits * (EACH_SPLIT_CYCLES + 2 * split_bytes / CHIP_BYTES);
}

typedef struct {
  const ffn_product *product;
  int multiprocessors, ring_bytes;
  ffn_general_plan best;
  double fewest_cycles;
} search;

// With k whole, and split for one tile and for two on each multiprocessor.
static void consider(search *s, ffn_general_plan *plan) {
  const ffn_product *p = s->product;
  plan->input_warps = FFN_GENERAL_WARPS / (plan->row_warps * plan->token_warps);
  if (p->batch_invariant && plan->input_warps > 1) return;
  plan->token_tiles = (uint32_t)ffn_ceil_div(p->m, (int64_t)plan->token_warps * plan->warp_tokens);
  plan->tiles = (uint32_t)ffn_ceil_div(ffn_weight_rows(p), 2 * (int64_t)ffn_general_half_width(plan));
  const int64_t most = ffn_most_stored_splits(p, plan->tiles, 2 * ffn_general_half_width(plan));
  for (int64_t each = 0; each <= 2; each++) {
    const int64_t splits = ffn_min(each * s->multiprocessors / ((int64_t)plan->token_tiles * plan->tiles), most);
    if (each && splits < 2) continue;
    split_into(p, plan, each ? splits : 1);
    if (!plan_stages(p, plan, s->ring_bytes)) return;
    const double cycles = cycles_of(p, plan, s->multiprocessors);
    if (cycles >= s->fewest_cycles) continue;
    s->fewest_cycles = cycles;
    s->best = *plan;
  }
}

static void consider_warps(search *s, ffn_general_plan plan) {
  for (plan.warp_tokens = FFN_GENERAL_FEW_TOKENS; plan.warp_tokens <= FFN_GENERAL_MANY_TOKENS; plan.warp_tokens *= 4)
    for (plan.token_warps = 1; plan.token_warps <= 2; plan.token_warps++)
      for (plan.row_warps = 1; plan.row_warps <= MOST_ROW_WARPS; plan.row_warps *= 2) consider(s, &plan);
}

// Each has the instruction's 64 rows of each half.
static void consider_warpgroups(search *s, ffn_general_plan plan) {
  plan.in_warpgroups = true;
  plan.row_warps = MOST_ROW_WARPS;
  plan.warp_tokens = FFN_GENERAL_MANY_TOKENS;
  for (plan.token_warps = 1; plan.token_warps <= 2; plan.token_warps++) consider(s, &plan);
}

static ffn_general_plan choose_plan(const ffn_context *context, const ffn_product *p) {
  const int ring_bytes = ffn_gpu_facts_of(context)->shared_bytes - FFN_GENERAL_RING_OFFSET;
  search s = {p, ffn_gpu_multiprocessors(context), ring_bytes, .fewest_cycles = INFINITY};
  ffn_general_plan plan = {0};
  describe_operands(p, &plan);
  const bool hopper = FFN_HOPPER && context->max_tier == FFN_TIER_SM90;
  if (hopper) consider_warpgroups(&s, plan);
  if (!hopper || !p->batch_invariant) consider_warps(&s, plan);  // the two round differently
  if (s.best.stages) plan_copies(p, &s.best);
  return s.best;
}

static const void *kernel_for(const ffn_product *p, const ffn_general_plan *plan) {
  const ffn_dtype dtype = ffn_suits_planes(p) ? FFN_FLOAT32 : p->x_dtype;
#if FFN_HOPPER
  if (plan->in_warpgroups) return ffn_general_kernel_sm90(dtype);
#endif
  (void)plan;
  return ffn_general_kernel_sm80(dtype);
}

ffn_status ffn_run_general(const ffn_context *context, const char *name, const ffn_product *product, void *workspace) {
  ffn_general_plan plan = choose_plan(context, product);
  if (!plan.stages) return ffn_fail(FFN_UNSUPPORTED, "the GPU has too little shared memory for %s", name);
  plan.split_sums = workspace;
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = kernel_for(product, &plan),
                                 .blocks = ffn_min(count_tiles(product, &plan), ffn_gpu_multiprocessors(context)),
                                 .threads = FFN_GENERAL_THREADS,
                                 .shared_bytes = FFN_GENERAL_RING_OFFSET + plan.stages * plan.stage_bytes,
                                 .overlaps = true};
  const ffn_status status = ffn_gpu_start(context, &launch, (const void *[]){product, &plan});
  if (status || plan.splits == 1) return status;
  const ffn_stored_splits stored = {workspace, plan.splits, plan.tiles, (uint32_t)ffn_general_half_width(&plan)};
  return ffn_add_stored_splits(context, name, product, &stored);
}
