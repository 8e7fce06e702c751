// A pass packs the x of as many strips as the workspace has room for, and then multiplies them.
//
// Many tokens with a short k or few outputs leave little work to each pass. Then each worker takes whole strips alone.
#include "cpu/pass.h"

#include <string.h>

#include "cpu/threads.h"

enum {
  PASS_STRIPS = 128,             // they lie on the stack
  PACKING_PER_THREAD = 1 << 13,  // elements of x that pay for waking one more thread
  // For each worker, so that one slow block does not leave the others idle. The more there are, the likelier is that.
  FEWEST_BLOCKS = 4,
  MOST_BLOCKS = 16,
  // Blocks are made no narrower than this merely for balance: each reads all of its x, and dense columns in runs as
  // long as it is wide.
  NARROWEST_ROWS = 64,
  NARROWEST_COLUMNS = 128,
  SHORTEST_STREAM = 1 << 13,  // of quantised weights, since each begins by waiting for memory
  SHORTEST_OWN_STRIP = 64,
  GOOD_OWN_STRIP = 128,  // tokens that pay for widening the weights
  TILE_TOKENS = 6,       // of a kernel that takes x unpacked, and so never pads it
};

typedef struct {
  const ffn_cpu_plan *plan;
  int64_t packed_tokens;
  int count;
  int sharers;  // workers that take each strip, where they take their own
  ffn_cpu_strip strips[PASS_STRIPS];
  uint8_t last_strips[FFN_MAX_THREADS];  // that each worker packed for itself
} pass;

static int64_t pieces_in_a_packing(const ffn_cpu_plan *plan) {
  return ffn_ceil_div(plan->product->k, FFN_CPU_PACKING_STEP);
}

static void pack_item(void *job, int64_t item, int worker) {
  const pass *p = job;
  const int64_t pieces = pieces_in_a_packing(p->plan), packing = item / pieces;
  const ffn_cpu_strip *s = &p->strips[packing / p->plan->packings];
  const int slot = (int)(packing % p->plan->packings);
  if (s->packed) ffn_cpu_pack_piece(p->plan, s, slot, item % pieces * FFN_CPU_PACKING_STEP, worker);
}

// The strip that has this item, packed.
static const ffn_cpu_strip *strip_of(pass *p, int64_t item, int worker) {
  int number = p->count - 1;
  while (p->strips[number].first_item > item) number--;
  const ffn_cpu_strip *s = &p->strips[number];
  if (!s->packed && p->last_strips[worker] != number) {
    p->last_strips[worker] = (uint8_t)number;
    ffn_cpu_pack_strip(p->plan, s, worker);
  }
  return s;
}

static void multiply_item(void *job, int64_t item, int worker) {
  pass *p = job;
  const ffn_cpu_strip *s = strip_of(p, item, worker);
  ffn_cpu_multiply_strip(p->plan, s, item - s->first_item, item - s->first_item + 1, worker);
}

// Here an item is the kernel's row multiple, and neighbours are joined into blocks of even width.
static void multiply_range(void *job, int64_t begin, int64_t end, int worker) {
  pass *p = job;
  while (begin < end) {
    const ffn_cpu_strip *s = strip_of(p, begin, worker);
    const int64_t first = begin - s->first_item, items = ffn_min(end - begin, s->column_blocks - first);
    const int64_t blocks = ffn_ceil_div(items, FFN_CPU_MAX_ROWS / s->entry->kernel->row_multiple);
    const int64_t width = ffn_ceil_div(items, blocks);
    ffn_cpu_multiply_strip(p->plan, s, first, first + width, worker);
    begin += width;
  }
}

// Each block reads all of its x, so more tokens want more rows.
static int64_t shortest_range(const pass *p, int64_t items) {
  const ffn_cpu_strip *s = &p->strips[0];
  const int64_t for_streams = ffn_ceil_div(SHORTEST_STREAM, ffn_max(p->plan->product->k, 1));
  const int64_t for_tokens = ffn_ceil_div(ffn_min(s->tokens, FFN_CPU_MAX_ROWS), s->entry->kernel->row_multiple);
  return ffn_min(ffn_max(for_streams, for_tokens), ffn_ceil_div(items, p->plan->workers));
}

static int64_t narrowest_block(const ffn_product *product, int64_t tokens) {
  return product->weight[0].column_stride == 1 ? ffn_min(ffn_cpu_padded(tokens), NARROWEST_ROWS) : NARROWEST_COLUMNS;
}

// Wide blocks give longer runs of dense columns and of the output, and spread a block's start over more short rows.
static int64_t widest_block(const ffn_cpu_plan *plan, const ffn_cpu_kernel *kernel, int64_t tokens) {
  if (plan->product->k <= FFN_CPU_SHORT_K && ffn_cpu_skips_epilogue(plan, kernel))
    return ffn_cpu_padded(plan->product->n);
  return (kernel->takes_wide_blocks ? FFN_CPU_WIDE_SUMS / tokens : FFN_CPU_MAX_ROWS) / (plan->interleaved ? 2 : 1);
}

static int64_t count_column_blocks(const pass *p, const ffn_cpu_strip *s) {
  const ffn_product *product = p->plan->product;
  const int64_t workers = p->plan->workers;
  const int64_t multiple = s->entry->kernel->row_multiple, units = ffn_ceil_div(product->n, multiple);
  if (ffn_has_quantized_weight(product)) return units;
  const bool wide = s->entry->kernel->takes_wide_blocks;
  const int64_t max_rows = widest_block(p->plan, s->entry->kernel, s->tokens);
  const int64_t possible = product->n * p->count / (workers * narrowest_block(product, s->tokens));
  const int64_t wanted = ffn_min(ffn_max(workers, FEWEST_BLOCKS), MOST_BLOCKS);
  const int64_t spare = wide || workers == 1 ? 1 : ffn_max(ffn_min(wanted, possible), 1);
  const int64_t blocks = ffn_max(ffn_ceil_div(units, max_rows / multiple), ffn_ceil_div(workers * spare, p->count));
  const int64_t most =
      ffn_min(units, ffn_ceil_div(product->n, s->tokens == 1 ? 16 : 24));  // that are worth reading x for
  return ffn_min(p->count == 1 ? ffn_round_up(blocks, workers) : blocks, most);
}

// No more threads pack than will multiply, since fetching from another core takes as long as packing.
static void pack_together(pass *p, int64_t items) {
  const ffn_cpu_plan *plan = p->plan;
  int64_t tokens = 0;
  for (int i = 0; i < p->count; i++)
    if (p->strips[i].packed) tokens += p->strips[i].tokens;
  if (tokens == 0) return;
  const int64_t effort = ffn_has_quantized_weight(plan->product) ? 4 : 1;
  const int packers =
      (int)ffn_min(ffn_min(plan->workers, items), effort * tokens * plan->product->k / PACKING_PER_THREAD);
  ffn_cpu_parallel(plan->context, packers, pieces_in_a_packing(plan) * plan->packings * p->count, pack_item, p);
}

// Neighbouring blocks of such weights share their pages, and memory serves those faster at the same time.
static bool reads_long_columns(const ffn_product *product) {
  return product->weight[0].column_stride != 1 && product->k > FFN_CPU_SHORT_K;
}

static void run_pass(pass *p) {
  const ffn_cpu_plan *plan = p->plan;
  int64_t items = 0;
  for (ffn_cpu_strip *s = p->strips; s < p->strips + p->count; s++) {
    s->column_blocks = count_column_blocks(p, s);
    s->first_item = items;
    items += s->column_blocks;
  }
  pack_together(p, items);
  memset(p->last_strips, PASS_STRIPS, (size_t)plan->workers);
  if (ffn_has_quantized_weight(plan->product) && items > 0)
    ffn_cpu_parallel_ranges(plan->context, plan->workers, items, shortest_range(p, items), multiply_range, p);
  else if (reads_long_columns(plan->product))
    ffn_cpu_parallel_in_order(plan->context, plan->workers, items, multiply_item, p);
  else
    ffn_cpu_parallel(plan->context, plan->workers, items, multiply_item, p);
  p->packed_tokens = p->count = 0;
}

// Strips are of even size, so that a few tokens left over never cost a reading of all the weights.
static void add_group(pass *p, const ffn_cpu_entry *entry, int32_t expert, int64_t first, int64_t rows) {
  const ffn_cpu_plan *plan = p->plan;
  const bool few = entry->most_tokens <= FFN_CPU_FEW_TOKENS;
  const int64_t share = ffn_ceil_div(rows, ffn_ceil_div(rows, few ? FFN_CPU_FEW_TOKENS : FFN_CPU_MAX_TOKENS));
  const int64_t size = few ? share : ffn_cpu_padded(share);
  ffn_report_kernel(plan->context, entry->name);
  for (int64_t done = 0; done < rows; done += size) {
    const int64_t tokens = ffn_min(size, rows - done);
    const int64_t room = ffn_cpu_packed_tokens(entry->kernel, tokens);
    if (p->count == PASS_STRIPS || p->packed_tokens + room > plan->room.tokens) run_pass(p);
    ffn_cpu_strip *s = &p->strips[p->count++];
    *s = (ffn_cpu_strip){.first = first + done, .tokens = tokens, .expert = expert, .entry = entry};
    if (!ffn_cpu_skips_packing(plan, entry) && !ffn_cpu_workers_pack(plan, entry->kernel, tokens))
      s->packed = plan->packed + p->packed_tokens * plan->room.token_floats;
    p->packed_tokens += room;
  }
}

// Here the first strip stands for all, and each worker has room for one.
static void multiply_own_strip(void *job, int64_t item, int worker) {
  const pass *p = job;
  ffn_cpu_strip s = p->strips[0];
  if (s.packed) s.packed += worker * s.tokens * p->plan->room.token_floats;
  s.first = item / p->sharers * s.tokens;
  s.tokens = ffn_min(s.tokens, p->plan->product->m - s.first);
  ffn_cpu_pack_strip(p->plan, &s, worker);
  for (int64_t block = item % p->sharers; block < s.column_blocks; block += p->sharers)
    ffn_cpu_multiply_strip(p->plan, &s, block, block + 1, worker);
}

static bool workers_take_strips(const ffn_cpu_plan *plan, const ffn_cpu_entry *entry) {
  const ffn_product *product = plan->product;
  if (ffn_has_quantized_weight(product) || product->batch_invariant || plan->unswapped) return false;
  const bool is_tall = product->m >= product->n && product->k <= FFN_CPU_SHORT_K;
  const int64_t room = plan->room.tokens / plan->workers;
  if (!entry->kernel->takes_unpacked_x) return is_tall && room >= SHORTEST_OWN_STRIP;
  return (is_tall || ffn_cpu_is_narrow(product, product->m)) &&
         (room >= TILE_TOKENS || ffn_cpu_skips_packing(plan, entry));
}

// Each strip widens all the weights, so many workers had better share the outputs of fewer strips.
static int count_sharers(const ffn_cpu_plan *plan) {
  const ffn_product *product = plan->product;
  int sharers = 1;
  for (int more = 2; more <= ffn_min(plan->workers, product->n / NARROWEST_ROWS); more++)
    if (plan->workers % more == 0 && product->m * sharers / plan->workers < GOOD_OWN_STRIP) sharers = more;
  return sharers;
}

static void run_by_strips(pass *p, const ffn_cpu_entry *entry) {
  const ffn_cpu_plan *plan = p->plan;
  const ffn_product *product = plan->product;
  const bool packs = !ffn_cpu_skips_packing(plan, entry);
  const int64_t multiple = entry->kernel->takes_unpacked_x ? TILE_TOKENS : FFN_CPU_PADDING;
  const int64_t room = packs ? ffn_min(plan->room.tokens / plan->workers, FFN_CPU_MAX_TOKENS) : FFN_CPU_MAX_TOKENS;
  p->sharers = packs ? 1 : count_sharers(plan);
  const int64_t teams = plan->workers / p->sharers;
  const int64_t rounds = ffn_ceil_div(product->m, teams * (room / multiple * multiple));
  const int64_t tokens = ffn_round_up(ffn_ceil_div(product->m, teams * rounds), multiple);
  const int64_t blocks = ffn_ceil_div(product->n, widest_block(plan, entry->kernel, tokens));
  p->strips[0] = (ffn_cpu_strip){.tokens = (int32_t)tokens,
                                 .entry = entry,
                                 .packed = packs ? plan->packed : NULL,
                                 .column_blocks = ffn_round_up(blocks, p->sharers)};
  ffn_report_kernel(plan->context, entry->name);
  ffn_cpu_parallel(plan->context, plan->workers, ffn_ceil_div(product->m, tokens) * p->sharers, multiply_own_strip, p);
}

void ffn_cpu_run_passes(const ffn_cpu_plan *plan) {
  const ffn_product *product = plan->product;
  const ffn_tier tier = plan->context->max_tier;
  pass p;  // not zeroed, since small calls would notice
  p.plan = plan;
  p.packed_tokens = p.count = 0;
  if (!product->groups.experts) {
    const ffn_cpu_entry *entry = ffn_cpu_choose(tier, product, product->m);
    if (workers_take_strips(plan, entry)) {
      run_by_strips(&p, entry);
      return;
    }
    add_group(&p, entry, 0, 0, product->m);
  }
  for (int32_t expert = 0; expert < product->groups.experts; expert++) {
    const ffn_group group = ffn_group_of(&product->groups, expert, product->m);
    if (group.rows) add_group(&p, ffn_cpu_choose(tier, product, group.rows), expert, group.first, group.rows);
  }
  run_pass(&p);
}
