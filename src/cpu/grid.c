// With many tokens and a short k or few outputs, threads that shared each strip would mostly be fetching x and lines of
// the output from one another. So the output is cut into a grid, and a worker packs and multiplies each cell alone.
#include "cpu/grid.h"

#include "cpu/threads.h"

enum {
  TILE_TOKENS = 6,      // of a kernel that takes x unpacked, and so never pads it
  COST_OF_A_CUT = 128,  // through a row of the output, in elements of an operand that are read
};

// Where a grid was measured to be faster than passes, on 16 cores.
enum { MANY_OUTPUTS = 4096 };                                         // with a modest k
enum { LONGEST_K = 4096, FEW_OUTPUTS = 768, OUTPUTS_PER_TOKEN = 6 };  // with a longer one

typedef struct {
  const ffn_cpu_plan *plan;
  ffn_cpu_strip strip;  // the first, which stands for all
  int across;           // cells in each strip
} grid;

static void multiply_cell(void *job, int64_t cell, int worker) {
  const grid *g = job;
  ffn_cpu_strip s = g->strip;
  if (s.packed) s.packed += worker * s.tokens * g->plan->room.token_floats;
  s.first = cell / g->across * s.tokens;
  s.tokens = ffn_min(s.tokens, g->plan->product->m - s.first);
  ffn_cpu_pack_strip(g->plan, &s, worker);
  const int64_t place = cell % g->across, end = (place + 1) * s.column_blocks / g->across;
  for (int64_t block = place * s.column_blocks / g->across; block < end; block++)
    ffn_cpu_multiply_strip(g->plan, &s, block, block + 1, worker);
}

static bool is_narrow(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel) {
  return kernel->takes_unpacked_x && ffn_cpu_is_narrow(plan->product, plan->product->m);
}

static bool mostly_writes(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel) {
  return plan->product->k <= FFN_CPU_PADDING && ffn_cpu_skips_epilogue(plan, kernel);
}

static bool may_suit(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel) {
  const ffn_product *product = plan->product;
  if (ffn_has_quantized_weight(product) || product->batch_invariant || plan->unswapped) return false;
  if (is_narrow(plan, kernel)) return true;
  if (product->m <= FFN_CPU_FEW_TOKENS || product->k == 0) return false;
  if (mostly_writes(plan, kernel)) return true;
  if (product->k <= FFN_CPU_MODEST_K) return product->n < ffn_max(product->m, MANY_OUTPUTS);
  return product->k <= LONGEST_K && product->n <= ffn_min(OUTPUTS_PER_TOKEN * product->m, FEW_OUTPUTS);
}

static int64_t token_multiple(const ffn_cpu_kernel *kernel) {
  return kernel->takes_unpacked_x ? TILE_TOKENS : kernel->token_multiple;
}

// What the busiest worker reads and multiplies, in elements read.
static double cost_of(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel, int across) {
  enum { PRODUCTS_PER_READ = 8 };
  const ffn_product *p = plan->product;
  const double tokens = (double)ffn_round_up(ffn_ceil_div(p->m, plan->workers / across), token_multiple(kernel));
  const double columns = (double)ffn_min(ffn_round_up(ffn_ceil_div(p->n, across), kernel->row_multiple), p->n);
  const double reads = (double)p->k * (tokens + columns) + (across > 1 ? COST_OF_A_CUT * tokens : 0);
  return reads + tokens * columns * (double)p->k / PRODUCTS_PER_READ;
}

static int count_across(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel) {
  const int64_t most = ffn_min(plan->workers, ffn_ceil_div(plan->product->n, kernel->row_multiple));
  int best = 1;
  for (int across = 2; across <= most; across *= 2)
    if (cost_of(plan, kernel, across) < cost_of(plan, kernel, best)) best = across;
  return best;
}

bool ffn_cpu_run_as_grid(const ffn_cpu_plan *plan, const ffn_cpu_entry *entry) {
  const ffn_product *product = plan->product;
  const ffn_cpu_kernel *kernel = entry->kernel;
  if (!may_suit(plan, kernel)) return false;
  const int across = count_across(plan, kernel), down = plan->workers / across;
  // A pass has narrower blocks, for threads to help one another with.
  if (down == 1 && product->m < product->n && !mostly_writes(plan, kernel)) return false;

  const bool packs = !ffn_cpu_skips_packing(plan, entry);
  const int64_t own_room = FFN_CPU_OWN_PACKING / ffn_max(plan->room.token_floats, 1);
  const int64_t shared_room = plan->room.tokens / plan->workers, multiple = token_multiple(kernel);
  const int64_t room = packs ? ffn_min(ffn_max(own_room, shared_room), FFN_CPU_MAX_TOKENS) : FFN_CPU_MAX_TOKENS;
  if (room < multiple) return false;

  const int64_t rounds = ffn_ceil_div(product->m, down * (room / multiple * multiple));
  // Each round reads a cell's weights again.
  if (rounds > 2 && product->k > FFN_CPU_MODEST_K && !is_narrow(plan, kernel)) return false;
  const int64_t tokens = ffn_round_up(ffn_ceil_div(product->m, down * rounds), multiple);
  const int64_t blocks = ffn_round_up(ffn_cpu_fewest_blocks(plan, kernel, tokens), across);
  grid g = {.plan = plan,
            .across = across,
            .strip = {.tokens = (int32_t)tokens,
                      .entry = entry,
                      .packed = packs && tokens > own_room ? plan->packed : NULL,
                      .column_blocks = ffn_min(blocks, ffn_ceil_div(product->n, kernel->row_multiple))}};
  ffn_report_kernel(plan->context, entry->name);
  ffn_cpu_parallel(plan->context, plan->workers, ffn_ceil_div(product->m, tokens) * across, multiply_cell, &g);
  return true;
}
