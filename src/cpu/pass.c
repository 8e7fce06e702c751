// A pass packs the x of as many strips as the workspace has room for, and then multiplies them.
#include "cpu/pass.h"

#include "cpu/grid.h"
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
  TINY_K = 16,          // up to which a block mostly writes, and each edge between two costs more than balance gains
  SHORT_COLUMNS = 256,  // of dense ones, up to which a thread gains more from keeping to its own share
  SHORTEST_STREAM = 1 << 13,  // of quantised weights, since each begins by waiting for memory
};

typedef struct {
  const ffn_cpu_plan *plan;
  int64_t packed_tokens;
  int count;
  ffn_cpu_strip strips[PASS_STRIPS];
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

// The number of the strip that a worker last packed for itself.
static int *last_strip_of(const ffn_cpu_plan *plan, int worker) {
  return (int *)(ffn_cpu_memory_of(plan, worker) + plan->room.packing_end);
}

// The strip that has this item, packed.
static const ffn_cpu_strip *strip_of(const pass *p, int64_t item, int worker) {
  int number = p->count - 1;
  while (p->strips[number].first_item > item) number--;
  const ffn_cpu_strip *s = &p->strips[number];
  int *last = last_strip_of(p->plan, worker);
  if (!s->packed && *last != number) {
    *last = number;
    ffn_cpu_pack_strip(p->plan, s, worker);
  }
  return s;
}

static void multiply_item(void *job, int64_t item, int worker) {
  const pass *p = job;
  const ffn_cpu_strip *s = strip_of(p, item, worker);
  ffn_cpu_multiply_strip(p->plan, s, item - s->first_item, item - s->first_item + 1, worker);
}

// Here an item is the kernel's row multiple, and neighbours are joined into blocks of even width.
static void multiply_range(void *job, int64_t begin, int64_t end, int worker) {
  const pass *p = job;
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

static int64_t count_column_blocks(const pass *p, const ffn_cpu_strip *s) {
  const ffn_product *product = p->plan->product;
  const int64_t workers = p->plan->workers;
  const int64_t multiple = s->entry->kernel->row_multiple, units = ffn_ceil_div(product->n, multiple);
  if (ffn_has_quantized_weight(product)) return units;
  const bool only_writes = product->k <= TINY_K && ffn_cpu_skips_epilogue(p->plan, s->entry->kernel);
  const bool wide = only_writes || s->entry->kernel->takes_wide_blocks;
  const int64_t fewest = ffn_cpu_fewest_blocks(p->plan, s->entry->kernel, s->tokens);
  const int64_t possible = product->n * p->count / (workers * narrowest_block(product, s->tokens));
  const int64_t wanted = ffn_min(ffn_max(workers, FEWEST_BLOCKS), MOST_BLOCKS);
  const int64_t spare = wide || workers == 1 ? 1 : ffn_max(ffn_min(wanted, possible), 1);
  const int64_t blocks = ffn_max(fewest, ffn_ceil_div(workers * spare, p->count));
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
  return product->weight[0].column_stride != 1 && product->k > SHORT_COLUMNS;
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
  for (int worker = 0; worker < plan->workers; worker++) *last_strip_of(plan, worker) = -1;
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

void ffn_cpu_run_passes(const ffn_cpu_plan *plan) {
  const ffn_product *product = plan->product;
  const ffn_tier tier = plan->context->max_tier;
  pass p;  // not zeroed, since small calls would notice
  p.plan = plan;
  p.packed_tokens = p.count = 0;
  if (!product->groups.experts) {
    const ffn_cpu_entry *entry = ffn_cpu_choose(tier, product, product->m);
    if (ffn_cpu_run_as_grid(plan, entry)) return;
    add_group(&p, entry, 0, 0, product->m);
  }
  for (int32_t expert = 0; expert < product->groups.experts; expert++) {
    const ffn_group group = ffn_group_of(&product->groups, expert, product->m);
    if (group.rows) add_group(&p, ffn_cpu_choose(tier, product, group.rows), expert, group.first, group.rows);
  }
  run_pass(&p);
}
