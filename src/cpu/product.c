// Cuts a product into blocks of tokens and output columns, and shares the blocks among threads.
//
// A strip is up to FFN_CPU_MAX_TOKENS tokens of one expert, with the kernel that suits so many. A pass packs the x of
// as many strips as fit the head of the workspace, and then multiplies them. Each worker's sums and scratch follow.
//
// A lone token that meets quantised weights is packed by each worker for itself instead. That takes less time than
// waking the workers once more, and than fetching what other cores have packed.
//
// A short k and many tokens leave little work to each pass. Then each worker packs and multiplies whole strips alone.
//
// With many tokens and few outputs, packing x would cost as much as multiplying it. So the two operands swap places:
// the weight is packed, and x is read where it lies.
#include "cpu/product.h"

#include <string.h>

#include "core/backend.h"
#include "cpu/choice.h"
#include "cpu/threads.h"

enum {
  PASS_TOKENS = 4 * FFN_CPU_MAX_TOKENS,
  PASS_STRIPS = 128,
  WORK_PER_THREAD = 1 << 16,     // multiply-adds that pay for waking one more thread
  PACKING_PER_THREAD = 1 << 13,  // elements of x, likewise
  // For each worker, so that one slow block does not leave the others idle. The more there are, the likelier is that.
  FEWEST_BLOCKS = 4,
  MOST_BLOCKS = 16,
  // Blocks are made no narrower than this merely for balance: each reads all of its x, and dense columns in runs as
  // long as it is wide.
  NARROWEST_ROWS = 64,
  NARROWEST_COLUMNS = 128,
  SHORTEST_STREAM = 1 << 13,  // of quantised weights, since each begins by waiting for memory
  SHORTEST_OWN_STRIP = 64,
  OWN_PACKING_STEP = FFN_CPU_MOST_COPIED,  // a whole vector of units
  DENSE_COLUMNS_SUMS = 8192,  // floats of sums in a block of the axpy kernel, which must stay in the first-level cache
};

static double work_for(const ffn_product *product, int64_t tokens) {
  return (double)ffn_max(tokens, 2) * (double)product->n * (double)ffn_max(product->k, 16);
}

static int workers_for(const ffn_context *context, double work) {
  return work >= (double)context->threads * WORK_PER_THREAD ? context->threads
                                                            : (int)ffn_max((int64_t)work / WORK_PER_THREAD, 1);
}

static int worker_count(const ffn_context *context, const ffn_product *product) {
  return workers_for(context, work_for(product, product->m));
}

static int64_t padded(int64_t count) { return ffn_round_up(count, FFN_CPU_PADDING); }

// Room for packed tokens. Groups get some to spare for their padding.
static int64_t pass_tokens(const ffn_product *product) {
  const int64_t for_each = !product->groups.experts ? 1 : ffn_has_quantized_weight(product) ? FFN_CPU_LONE_ROOM : 2;
  return ffn_min(padded(for_each * product->m), PASS_TOKENS);
}

// Room for one token's packed x. Quantised gate and up may each need a packing of their own.
static int packings_at_most(const ffn_product *product) {
  return ffn_has_quantized_weight(product) ? ffn_weight_count(product) : 1;
}

static int64_t packed_floats(const ffn_product *product) {
  return ffn_has_quantized_weight(product) ? ffn_ceil_div(product->k, FFN_CPU_UNIT) * FFN_CPU_PACKED_UNIT
                                           : padded(product->k);
}

static int64_t packing_floats(const ffn_product *product) { return pass_tokens(product) * packed_floats(product); }

// Room for one weight's sums.
static int64_t sums_floats(const ffn_product *product) {
  const int64_t columns = ffn_min(padded(product->n), FFN_CPU_MAX_ROWS) + FFN_CPU_PADDING;
  return ffn_max(padded(ffn_min(product->m, FFN_CPU_MAX_TOKENS)) * columns, 2 * (int64_t)DENSE_COLUMNS_SUMS);
}

static int64_t units_floats(const ffn_product *product) {
  return ffn_has_quantized_weight(product) ? (FFN_CPU_MOST_UNITS + 1) * (FFN_CPU_UNIT_BYTES / (int64_t)sizeof(float))
                                           : 0;
}

static int64_t floats_before_scratch(const ffn_product *product) {
  return 2 * sums_floats(product) + units_floats(product);
}

static int64_t worker_floats(const ffn_product *product) {
  const int64_t scratch_row = FFN_CPU_SCRATCH_ROW + padded(ffn_min(product->m, FFN_CPU_MAX_TOKENS));
  return floats_before_scratch(product) + FFN_CPU_MAX_ROWS * scratch_row;
}

static int64_t moments_bytes(const ffn_product *product) {
  const int64_t rows = product->norm.is_present ? product->m / product->groups.rows_per_x : 0;
  return ffn_round_up(rows * (int64_t)sizeof(ffn_cpu_moments), FFN_WORKSPACE_ALIGNMENT);
}

static int64_t workspace_of(const ffn_product *product, int workers) {
  const int64_t floats = packings_at_most(product) * packing_floats(product) + workers * worker_floats(product);
  return moments_bytes(product) + floats * (int64_t)sizeof(float);
}

// The epilogue then gathers each sum, which a long k pays for.
static bool swaps_operands(const ffn_product *p) {
  const bool is_simple = ffn_common_dtype(p) && !p->paired && !p->groups.experts && !p->norm.is_present;
  const bool is_narrow = p->n <= 2 * FFN_CPU_MAX_TOKENS && p->m >= 2 * p->n && p->k >= 2 * p->n;
  return is_simple && is_narrow && p->k > FFN_CPU_SHORT_K && !p->batch_invariant;
}

// Its sums are the transpose of the product's. It has no epilogue of its own.
static ffn_product swapped(const ffn_product *p) {
  const ffn_weight_view *weight = &p->weight[0];
  return (ffn_product){.m = p->n,
                       .n = p->m,
                       .k = p->k,
                       .x_dtype = p->x_dtype,
                       .x = {weight->data, weight->row_stride, weight->column_stride},
                       .weight[0] = {.data = p->x.data,
                                     .format = weight->format,
                                     .row_stride = p->x.row_stride,
                                     .column_stride = p->x.column_stride},
                       .groups.rows_per_x = 1};
}

int64_t ffn_cpu_product_workspace(const ffn_context *context, const ffn_product *product) {
  // A worker's room grows with the tokens up to a whole block. Their number grows only beyond that, and is rounded up,
  // so that ten times the tokens never need more than ten times the workspace.
  const double work = work_for(product, ffn_max(product->m, FFN_CPU_MAX_TOKENS));
  const int workers = workers_for(context, work + WORK_PER_THREAD);
  if (!swaps_operands(product)) return workspace_of(product, workers);
  const ffn_product other_way = swapped(product);
  // It must serve fewer tokens too.
  return ffn_max(workspace_of(product, workers), workspace_of(&other_way, workers));
}

typedef struct {
  int64_t first, tokens;
  int32_t expert;
  const ffn_cpu_entry *entry;
  float *packed;  // NULL if each worker packs it
  int64_t column_blocks, first_item;
} strip;

typedef struct {
  const ffn_context *context;
  const ffn_product *product;
  const ffn_product *unswapped;  // NULL unless the first is its transpose
  int workers;
  bool interleaved;  // gate and up are multiplied as one weight
  int packings;      // of x: one, or one for each weight
  ffn_cpu_moments *moments;
  float *packed, *worker_memory;
  int64_t packed_tokens;
  int count;
  strip strips[PASS_STRIPS];
  uint8_t last_strips[FFN_MAX_THREADS];  // that each worker took
} pass;

static float *memory_of(const pass *p, int worker) { return p->worker_memory + worker * worker_floats(p->product); }

// A kernel that takes pairs sees each as one float32.
static bool takes_pairs(const strip *s) { return s->entry->need == FFN_BFLOAT16_PAIRS; }
static int64_t inputs_of(const pass *p, const strip *s) { return takes_pairs(s) ? p->product->k / 2 : p->product->k; }

// A weight as a strip's kernel sees it. If gate and up are interleaved, slot 0 is both.
static ffn_weight_view weight_for(const pass *p, const strip *s, int slot) {
  ffn_weight_view weight = p->product->weight[slot];
  if (p->interleaved) weight.row_stride = 1;
  if (!takes_pairs(s)) return weight;
  weight.format = ffn_format_of(FFN_FLOAT32);
  weight.expert_stride /= 2;
  weight.row_stride /= 2;
  return weight;
}

static int64_t lone_floats(const pass *p, const ffn_cpu_kernel *kernel) {
  return kernel->lone_room * packed_floats(p->product);
}

// A worker's own packing lies in its scratch, of which a lone token needs only one float for each row.
static bool workers_pack(const pass *p, const ffn_cpu_kernel *kernel, int64_t tokens) {
  const int64_t room = (int64_t)FFN_CPU_MAX_ROWS * FFN_CPU_SCRATCH_ROW;
  return tokens == 1 && kernel->lone_room && p->packings * lone_floats(p, kernel) <= room;
}

static float *packed_for(const pass *p, const strip *s, int slot, float *memory) {
  const bool second = slot && p->packings == 2;
  if (s->packed) return s->packed + second * packing_floats(p->product);
  return memory + floats_before_scratch(p->product) + FFN_CPU_MAX_ROWS + second * lone_floats(p, s->entry->kernel);
}

// Columns [begin, end) of a strip's x, where they lie or else as the prologue copies them.
static ffn_operand x_of(const pass *p, const strip *s, const ffn_list *permutation, int64_t begin, int64_t end,
                        float *memory) {
  const ffn_product *product = p->product;
  const ffn_dtype dtype = ffn_cpu_operand_dtype(s->entry, product);
  if (!product->groups.order && !permutation->data && !product->norm.is_present && dtype == product->x_dtype) {
    ffn_operand x = product->x;
    x.data = ffn_element(x.data, dtype, s->first * x.row_stride + begin * x.column_stride);
    return x;
  }
  const int32_t *columns = permutation->data;
  const ffn_cpu_copy copy = {.product = product,
                             .first = s->first,
                             .tokens = s->tokens,
                             .begin = begin,
                             .columns = end - begin,
                             .permutation = columns ? columns + s->expert * permutation->expert_stride + begin : NULL,
                             .moments = p->moments,
                             .dtype = dtype,
                             .scratch = memory,
                             .to = memory + 3 * (ptrdiff_t)FFN_CPU_MOST_COPIED};
  s->entry->prologue(&copy);
  return (ffn_operand){copy.to, copy.columns, 1};
}

// Of more than FFN_CPU_PACKING_STEP columns only for one token.
static void pack_columns(const pass *p, const strip *s, int slot, int64_t begin, int64_t columns, float *memory) {
  const ffn_product *product = p->product;
  const ffn_weight_view weight = weight_for(p, s, slot);
  ffn_cpu_piece piece = {.x_dtype = takes_pairs(s) ? FFN_FLOAT32 : ffn_cpu_operand_dtype(s->entry, product),
                         .weight = &weight,
                         .tokens = s->tokens,
                         .k = inputs_of(p, s),
                         .begin = begin,
                         .packed = packed_for(p, s, slot, memory),
                         .batch_invariant = product->batch_invariant};
  piece.end = ffn_min(begin + columns, piece.k);
  if (piece.begin >= piece.end) return;

  const int64_t elements = takes_pairs(s) ? 2 : 1;  // in each of the kernel's columns
  piece.x = x_of(p, s, &weight.permutation, piece.begin * elements, piece.end * elements, memory);
  piece.x.row_stride /= elements;
  s->entry->kernel->pack(&piece);
}

static void pack_piece(void *job, int64_t item, int worker) {
  const pass *p = job;
  const strip *s = &p->strips[item / p->packings % p->count];
  const int64_t begin = item / p->packings / p->count * FFN_CPU_PACKING_STEP;
  if (s->packed) pack_columns(p, s, (int)(item % p->packings), begin, FFN_CPU_PACKING_STEP, memory_of(p, worker));
}

static void pack_for_one_worker(const pass *p, const strip *s, float *memory) {
  for (int slot = 0; slot < p->packings; slot++)
    for (int64_t begin = 0; begin < p->product->k; begin += OWN_PACKING_STEP)
      pack_columns(p, s, slot, begin, OWN_PACKING_STEP, memory);
}

// Blocks differ in width by at most the kernel's row multiple.
static int64_t first_column_of(const strip *s, int64_t n, int64_t column_block) {
  const int64_t multiple = s->entry->kernel->row_multiple, units = ffn_ceil_div(n, multiple);
  const int64_t unit = column_block * (units / s->column_blocks) + ffn_min(column_block, units % s->column_blocks);
  return ffn_min(unit * multiple, n);
}

static const strip *strip_of(const pass *p, int64_t item) {
  const strip *s = &p->strips[p->count - 1];
  while (s->first_item > item) s--;
  return s;
}

static ffn_cpu_sums transposed(ffn_cpu_sums sums) {
  return (ffn_cpu_sums){.first_token = sums.first_column,
                        .tokens = sums.columns,
                        .first_column = sums.first_token,
                        .columns = sums.tokens,
                        .sums = {sums.sums[0]},
                        .sums_stride = sums.sums_step,
                        .sums_step = sums.sums_stride};
}

// Items [begin, end) of one strip, as one block.
static void multiply_block(const pass *p, const strip *s, int64_t begin, int64_t end, float *memory) {
  const ffn_product *product = p->product;
  ffn_cpu_sums result = {.expert = s->expert,
                         .first_token = s->first,
                         .tokens = s->tokens,
                         .first_column = first_column_of(s, product->n, begin - s->first_item),
                         .sums_step = p->interleaved ? 2 : 1};
  result.columns = first_column_of(s, product->n, end - s->first_item) - result.first_column;
  result.sums_stride = padded(result.columns * result.sums_step) + FFN_CPU_PADDING / 2;  // spreads over cache sets
  result.sums[0] = memory;
  result.sums[1] = memory + (p->interleaved ? 1 : sums_floats(product));

  for (int slot = 0; slot < (p->interleaved ? 1 : ffn_weight_count(product)); slot++) {
    const ffn_weight_view weight = weight_for(p, s, slot);
    const ffn_cpu_block block = {.tokens = result.tokens,
                                 .rows = result.columns * result.sums_step,
                                 .k = inputs_of(p, s),
                                 .n = product->n,
                                 .packed_x = packed_for(p, s, slot, memory),
                                 .weight = &weight,
                                 .expert = s->expert,
                                 .first_row = result.first_column * result.sums_step,
                                 .sums = memory + slot * sums_floats(product),
                                 .sums_stride = result.sums_stride,
                                 .units = memory + 2 * sums_floats(product),
                                 .scratch = memory + floats_before_scratch(product),
                                 .batch_invariant = product->batch_invariant};
    if (block.k == 0)
      memset(block.sums, 0, (size_t)(block.tokens * block.sums_stride) * sizeof(float));
    else
      s->entry->kernel->multiply(&block);
  }
  if (p->unswapped) result = transposed(result);
  s->entry->epilogue(p->unswapped ? p->unswapped : product, &result);
}

static void multiply_item(void *job, int64_t item, int worker) {
  multiply_block(job, strip_of(job, item), item, item + 1, memory_of(job, worker));
}

// Here an item is the kernel's row multiple, and neighbours are joined into blocks of even width.
static void multiply_range(void *job, int64_t begin, int64_t end, int worker) {
  pass *p = job;
  float *memory = memory_of(p, worker);
  while (begin < end) {
    const strip *s = strip_of(p, begin);
    const int number = (int)(s - p->strips);
    if (p->last_strips[worker] != number) {
      p->last_strips[worker] = (uint8_t)number;
      if (!s->packed) pack_for_one_worker(p, s, memory);
    }
    const int64_t items = ffn_min(end, s->first_item + s->column_blocks) - begin;
    const int64_t blocks = ffn_ceil_div(items, FFN_CPU_MAX_ROWS / s->entry->kernel->row_multiple);
    const int64_t width = ffn_ceil_div(items, blocks);
    multiply_block(p, s, begin, begin + width, memory);
    begin += width;
  }
}

// Each block reads all of its x, so more tokens want more rows.
static int64_t shortest_range(const pass *p, int64_t items) {
  const strip *s = &p->strips[0];
  const int64_t for_streams = ffn_ceil_div(SHORTEST_STREAM, ffn_max(p->product->k, 1));
  const int64_t for_tokens = ffn_ceil_div(ffn_min(s->tokens, FFN_CPU_MAX_ROWS), s->entry->kernel->row_multiple);
  return ffn_min(ffn_max(for_streams, for_tokens), ffn_ceil_div(items, p->workers));
}

static int64_t narrowest_block(const ffn_product *product, int64_t tokens) {
  return product->weight[0].column_stride == 1 ? ffn_min(padded(tokens), NARROWEST_ROWS) : NARROWEST_COLUMNS;
}

static int64_t count_column_blocks(const pass *p, const strip *s) {
  const int64_t multiple = s->entry->kernel->row_multiple, units = ffn_ceil_div(p->product->n, multiple);
  if (ffn_has_quantized_weight(p->product)) return units;
  // Dense columns are read in runs as long as the block is wide, so there fewer and wider blocks are faster.
  const bool wide = s->entry->kernel->takes_wide_blocks;
  const int64_t max_rows = (wide ? DENSE_COLUMNS_SUMS / s->tokens : FFN_CPU_MAX_ROWS) / (p->interleaved ? 2 : 1);
  const int64_t narrowest = narrowest_block(p->product, s->tokens);
  const int64_t possible = p->product->n * p->count / (p->workers * narrowest);
  const int64_t wanted = ffn_min(ffn_max(p->workers, FEWEST_BLOCKS), MOST_BLOCKS);
  const int64_t spare = wide || p->workers == 1 ? 1 : ffn_max(ffn_min(wanted, possible), 1);
  const int64_t blocks = ffn_max(ffn_ceil_div(units, max_rows / multiple), ffn_ceil_div(p->workers * spare, p->count));
  return ffn_min(p->count == 1 ? ffn_round_up(blocks, p->workers) : blocks, units);
}

static void run_pass(pass *p) {
  int64_t items = 0, tokens = 0;
  for (strip *s = p->strips; s < p->strips + p->count; s++) {
    s->column_blocks = count_column_blocks(p, s);
    s->first_item = items;
    items += s->column_blocks;
    if (s->packed) tokens += s->tokens;
  }
  const int64_t pieces = ffn_ceil_div(p->product->k, FFN_CPU_PACKING_STEP) * p->count * p->packings;
  const int64_t effort = ffn_has_quantized_weight(p->product) ? 4 : 1;
  const int packers = (int)ffn_min(p->workers, effort * tokens * p->product->k / PACKING_PER_THREAD);
  if (tokens > 0) ffn_cpu_parallel(p->context, packers, pieces, pack_piece, p);
  if (ffn_has_quantized_weight(p->product) && items > 0) {
    memset(p->last_strips, PASS_STRIPS, (size_t)p->workers);
    ffn_cpu_parallel_ranges(p->context, p->workers, items, shortest_range(p, items), multiply_range, p);
  } else {
    ffn_cpu_parallel(p->context, p->workers, items, multiply_item, p);
  }
  p->packed_tokens = p->count = 0;
}

// Here the first strip stands for all, and each worker has room for one.
static void multiply_own_strip(void *job, int64_t item, int worker) {
  const pass *p = job;
  float *memory = memory_of(p, worker);
  strip s = p->strips[0];
  s.packed += worker * s.tokens * packed_floats(p->product);
  s.first = item * s.tokens;
  s.tokens = ffn_min(s.tokens, p->product->m - s.first);
  pack_columns(p, &s, 0, 0, FFN_CPU_PACKING_STEP, memory);
  for (int64_t block = 0; block < s.column_blocks; block++) multiply_block(p, &s, block, block + 1, memory);
}

static bool workers_take_strips(const pass *p) {
  const ffn_product *product = p->product;
  const bool is_simple = !product->groups.experts && !ffn_has_quantized_weight(product) && !product->batch_invariant;
  const bool is_tall = product->m >= product->n && pass_tokens(product) >= (int64_t)p->workers * SHORTEST_OWN_STRIP;
  return is_simple && is_tall && product->k <= FFN_CPU_SHORT_K;
}

static void run_by_strips(pass *p) {
  const ffn_product *product = p->product;
  const ffn_cpu_entry *entry = ffn_cpu_choose(p->context->max_tier, product, product->m);
  ffn_report_kernel(p->context, entry->name);
  const int64_t room = pass_tokens(product) / p->workers / FFN_CPU_PADDING * FFN_CPU_PADDING;
  const int64_t rounds = ffn_ceil_div(product->m, p->workers * ffn_min(room, FFN_CPU_MAX_TOKENS));
  const int64_t tokens = padded(ffn_ceil_div(product->m, p->workers * rounds));
  const int64_t blocks = ffn_ceil_div(product->n, FFN_CPU_MAX_ROWS / (p->interleaved ? 2 : 1));
  p->strips[0] = (strip){.tokens = tokens, .entry = entry, .packed = p->packed, .column_blocks = blocks};
  ffn_cpu_parallel(p->context, p->workers, ffn_ceil_div(product->m, tokens), multiply_own_strip, p);
}

// Strips are of even size, so that a few tokens left over never cost a reading of all the weights.
static void add_group(pass *p, int32_t expert, int64_t first, int64_t rows) {
  if (rows == 0) return;
  const ffn_cpu_entry *entry = ffn_cpu_choose(p->context->max_tier, p->product, rows);
  const bool few = entry->most_tokens <= FFN_CPU_FEW_TOKENS;
  const int64_t share = ffn_ceil_div(rows, ffn_ceil_div(rows, few ? FFN_CPU_FEW_TOKENS : FFN_CPU_MAX_TOKENS));
  const int64_t size = few ? share : padded(share);
  ffn_report_kernel(p->context, entry->name);
  for (int64_t done = 0; done < rows; done += size) {
    const int64_t tokens = ffn_min(size, rows - done);
    const int64_t room = ffn_max(ffn_round_up(tokens, entry->kernel->token_multiple), entry->kernel->lone_room);
    if (p->count == PASS_STRIPS || p->packed_tokens + room > pass_tokens(p->product)) run_pass(p);
    float *packed = p->packed + p->packed_tokens * packed_floats(p->product);
    p->strips[p->count++] = (strip){.first = first + done,
                                    .tokens = tokens,
                                    .expert = expert,
                                    .entry = entry,
                                    .packed = workers_pack(p, entry->kernel, tokens) ? NULL : packed};
    p->packed_tokens += room;
  }
}

static bool share_packing(const ffn_product *product) {
  const ffn_weight_view *first = &product->weight[0], *last = ffn_last_weight(product);
  if (!ffn_has_quantized_weight(product)) return true;
  const bool scaled_alike = first->block_columns == last->block_columns && first->groups == last->groups &&
                            !first->zeros.data == !last->zeros.data;
  return first->format.code == last->format.code && scaled_alike && first->permutation.data == last->permutation.data &&
         first->permutation.expert_stride == last->permutation.expert_stride;
}

ffn_status ffn_cpu_product(const ffn_context *context, const ffn_product *product, void *workspace) {
  pass p;  // these are not zeroed, since small calls would notice
  ffn_product other_way;
  p.workers = worker_count(context, product);
  p.unswapped = swaps_operands(product) ? product : NULL;
  if (p.unswapped) {
    other_way = swapped(product);
    product = &other_way;
  }
  p.context = context;
  p.product = product;
  p.interleaved = ffn_columns_interleaved(product);
  p.packings = share_packing(product) ? 1 : 2;
  p.moments = memset(workspace, 0, (size_t)moments_bytes(product));
  p.packed = (float *)((char *)workspace + moments_bytes(product));
  p.worker_memory = p.packed + packings_at_most(product) * packing_floats(product);
  p.packed_tokens = p.count = 0;

  if (workers_take_strips(&p)) {
    run_by_strips(&p);
    return FFN_OK;
  }
  if (!product->groups.experts) add_group(&p, 0, 0, product->m);
  for (int32_t expert = 0; expert < product->groups.experts; expert++) {
    const ffn_group group = ffn_group_of(&product->groups, expert, product->m);
    add_group(&p, expert, group.first, group.rows);
  }
  run_pass(&p);
  return FFN_OK;
}
