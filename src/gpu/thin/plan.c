#include "gpu/thin/plan.h"

#include <stdlib.h>

#include "gpu/light/plan.h"
#include "gpu/runtime/launch.h"
#include "gpu/thin/parameters.h"

enum {
  WARP = 32,
  FEWEST_OWN_INPUTS = 6,     // fewer would only add to the sums that must meet
  MOST_UNSPLIT_INPUTS = 16,  // of a thread, before it pays to start a cluster
  BURST_BYTES = 64,          // that memory serves at once
  FEWEST_TILES = 16,

  SHORTEST_K = 16,  // for each vector, unless the lines are many
  MANY_TOKENS = 2800,
  MANY_ROWS = 16000,
  LIGHT_K = 16,  // up to which the light kernel is faster, if it would take several vectors
  TINY_K = 8,    // from this to the next, a warp reads too little of each of so many rows
  SHORT_K = 128,
  FEW_LINES = 256,
  LONGEST_K = 40 << 10,
  LINE_WORK = 16,  // a line's start and end, in elements
};

// The most elements of the long side with which it wins, for up to two vectors and for more.
static const int64_t MOST_IN_16_BITS[] = {32000000, 16000000}, MOST_IN_FLOAT32[] = {200000000, 40000000};
static const int64_t MOST_IN_CHUNKS[] = {2400000, 1200000}, MOST_IN_CHUNKS_OF_FLOAT32[] = {12000000, 2000000};

static bool accepts(const ffn_product *p) {
  if (p->batch_invariant || p->groups.experts || !ffn_common_dtype(p)) return false;
  if (p->k == 0 || ffn_max(ffn_max(p->m, p->n), p->k) > FFN_MAX_TILED_SIZE) return false;
  const ffn_weight_view *gate = &p->weight[0], *up = ffn_last_weight(p);
  if (ffn_max(llabs(gate->column_stride), llabs(p->x.column_stride)) >= FFN_MAX_TILED_SIZE) return false;
  const bool lie_alike = gate->row_stride == up->row_stride && gate->column_stride == up->column_stride;
  return lie_alike && ffn_min(p->m, ffn_weight_rows(p)) <= FFN_THIN_MOST_VECTORS;
}

// The other kernels take such operands faster, but cannot spread a few long lines over the GPU. The ring also reads
// constant weights ahead.
static bool beats_chunks(const ffn_product *p, int64_t vectors, int64_t lines) {
  const bool weights_are_long = p->m < ffn_weight_rows(p), is_ahead = weights_are_long && p->has_model_weights;
  if (p->x_dtype == FFN_FLOAT32)
    return !(is_ahead && lines > FEW_LINES) && lines * p->k <= MOST_IN_CHUNKS_OF_FLOAT32[vectors > 2];
  if (is_ahead || (weights_are_long && p->weight[0].column_stride != 1)) return false;
  return (p->k >= lines || p->k <= SHORTEST_K) && lines * p->k <= MOST_IN_CHUNKS[vectors > 2];
}

bool ffn_thin_is_best(const ffn_product *p) {
  if (p->norm.is_present || !accepts(p)) return false;
  const bool is_float32 = p->x_dtype == FFN_FLOAT32;
  const int64_t rows = ffn_weight_rows(p), vectors = ffn_min(p->m, rows), lines = ffn_max(p->m, rows);
  const bool has_many_lines = p->m < rows ? rows >= MANY_ROWS && vectors <= 2 : p->m >= MANY_TOKENS;
  if (p->k < SHORTEST_K * vectors && !has_many_lines) return false;
  if (vectors > 1 && p->k <= LIGHT_K && ffn_light_is_best(p)) return false;
  const bool has_short_rows = p->weight[0].column_stride == 1 && p->k >= TINY_K && p->k < SHORT_K;
  if (p->m < rows && rows >= MANY_ROWS && has_short_rows) return false;
  if (p->k > LONGEST_K && lines < FEW_LINES) return false;  // a cluster would leave most of the GPU idle
  if (ffn_lies_in_chunks(p) && (!is_float32 || p->m < rows)) return beats_chunks(p, vectors, lines);
  return lines * (p->k + LINE_WORK) <= (is_float32 ? MOST_IN_FLOAT32 : MOST_IN_16_BITS)[vectors > 2];
}

static void describe_sides(const ffn_product *p, ffn_thin_plan *plan) {
  const int64_t bytes = ffn_dtype_bytes(p->x_dtype);
  const ffn_weight_view *w = &p->weight[0];
  const ffn_thin_side x = {
      {p->x.data, p->x.data}, p->x.row_stride * bytes, (int)(p->x.column_stride * bytes), (int)p->m, false};
  const ffn_thin_side weights = {{w->data, ffn_last_weight(p)->data},
                                 w->row_stride * bytes,
                                 (int)(w->column_stride * bytes),
                                 (int)p->n,
                                 p->paired};
  plan->x_is_long = p->m > ffn_weight_rows(p);
  plan->lines = plan->x_is_long ? x : weights;
  plan->vectors = plan->x_is_long ? weights : x;
  plan->lines_first = plan->lines.input_bytes != bytes;
}

static int shift_to_cover(int64_t count) {
  int shift = 0;
  while (INT64_C(1) << shift < count) shift++;
  return shift;
}

// Threads side by side should read whole bursts, but not at the price of too few blocks. A team is the
// threads that share lines.
static int fewest_lines_shift(const ffn_thin_plan *plan, int64_t teams, int burst_shift) {
  if (!plan->lines_first) return 0;
  const int spread_shift = (int)ffn_max(shift_to_cover(teams / FEWEST_TILES), burst_shift - 3);
  return (int)ffn_min(ffn_min(spread_shift, burst_shift), shift_to_cover(teams));
}

// As many threads along k as fill the GPU.
static void divide_threads(const ffn_context *context, const ffn_product *p, int64_t teams, int vectors,
                           ffn_thin_plan *plan) {
  const int multiprocessors = ffn_gpu_multiprocessors(context), block_shift = shift_to_cover(FFN_THIN_THREADS);
  const int burst_shift = shift_to_cover(BURST_BYTES / ffn_dtype_bytes(p->x_dtype));
  const int resident_threads = FFN_THIN_THREADS * ffn_thin_resident_blocks(vectors);
  const int64_t room = (int64_t)resident_threads * multiprocessors / teams;
  int64_t team_shift = ffn_min(shift_to_cover(room + 1) - 1, shift_to_cover(ffn_ceil_div(p->k, FEWEST_OWN_INPUTS)));
  team_shift = ffn_max(team_shift, plan->lines_first ? 0 : ffn_min(burst_shift, shift_to_cover(p->k)));

  const int fewest = fewest_lines_shift(plan, teams, burst_shift);
  plan->input_shift = (int)ffn_min(team_shift, block_shift - fewest);
  const int64_t wanted = ffn_min(shift_to_cover(ffn_ceil_div(teams, multiprocessors)), block_shift - plan->input_shift);
  plan->line_shift = (int)ffn_max(ffn_max(wanted, fewest), shift_to_cover(WARP) - plan->input_shift);

  const int most = (int)ffn_min(ffn_gpu_largest_cluster(context, ffn_thin_kernel(p->x_dtype, 1)), FFN_THIN_MOST_SPLITS);
  const bool splits = p->k >> plan->input_shift > MOST_UNSPLIT_INPUTS;
  plan->splits = splits ? (int)ffn_min(1 << (team_shift - plan->input_shift), most) : 1;
}

ffn_status ffn_run_thin(const ffn_context *context, const char *name, const ffn_product *product) {
  ffn_thin_plan plan = {.k = (int)product->k};
  describe_sides(product, &plan);
  plan.prefetches = !plan.x_is_long && product->constant_weights;
  const int64_t teams = ffn_ceil_div(ffn_max(product->m, ffn_weight_rows(product)), FFN_THIN_OWN_LINES);
  const int vectors = 1 << shift_to_cover(ffn_min(product->m, ffn_weight_rows(product)));
  divide_threads(context, product, teams, vectors, &plan);
  const int threads = 1 << (plan.line_shift + plan.input_shift);
  const int64_t blocks = ffn_ceil_div(teams, 1 << plan.line_shift) * plan.splits;
  const int sums_bytes = threads * FFN_THIN_OWN_LINES * vectors * (int)sizeof(float);
  const int spreading_bytes = ffn_gpu_spreading_bytes(context, 2 * blocks);  // an exact share would starve its L1 cache
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_thin_kernel(product->x_dtype, vectors),
                                 .blocks = blocks,
                                 .threads = threads,
                                 .shared_bytes = (int)ffn_max(sums_bytes, spreading_bytes),
                                 .cluster = plan.splits,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan});
}
