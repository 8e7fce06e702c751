// Cuts a product into blocks of tokens and output columns, and shares the blocks among threads.
//
// A strip is up to FFN_CPU_MAX_TOKENS tokens of one expert, with the kernel that suits so many. A pass packs the x of
// as many strips as fit the head of the workspace, and then multiplies them. Each worker's sums and scratch follow.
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
  return ffn_min(padded(product->groups.experts ? 2 * product->m : product->m), PASS_TOKENS);
}

// Room for one weight's sums.
static int64_t sums_floats(const ffn_product *product) {
  const int64_t columns = ffn_min(padded(product->n), FFN_CPU_MAX_ROWS) + FFN_CPU_PADDING;
  return ffn_max(padded(ffn_min(product->m, FFN_CPU_MAX_TOKENS)) * columns, 2 * (int64_t)DENSE_COLUMNS_SUMS);
}

static int64_t worker_floats(const ffn_product *product) {
  const int64_t scratch_row = FFN_CPU_SCRATCH_ROW + padded(ffn_min(product->m, FFN_CPU_MAX_TOKENS));
  return 2 * sums_floats(product) + FFN_CPU_MAX_ROWS * scratch_row;
}

int64_t ffn_cpu_product_workspace(const ffn_context *context, const ffn_product *product) {
  const int64_t packed = pass_tokens(product) * padded(product->k);
  // A worker's room grows with the tokens up to a whole block. Their number grows only beyond that, and is rounded up,
  // so that ten times the tokens never need more than ten times the workspace.
  const double work = work_for(product, ffn_max(product->m, FFN_CPU_MAX_TOKENS));
  return (packed + workers_for(context, work + WORK_PER_THREAD) * worker_floats(product)) * (int64_t)sizeof(float);
}

typedef struct {
  int64_t first, tokens;
  int32_t expert;
  const ffn_cpu_entry *entry;
  float *packed;
  int64_t column_blocks, first_item;
} strip;

typedef struct {
  const ffn_context *context;
  const ffn_product *product;
  int workers;
  bool interleaved;  // gate and up are multiplied as one weight
  float *packed, *worker_memory;
  int64_t packed_tokens;
  int count;
  strip strips[PASS_STRIPS];
} pass;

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

static void pack_piece(void *job, int64_t item, int worker) {
  const pass *p = job;
  const ffn_product *product = p->product;
  const strip *s = &p->strips[item % p->count];
  const int64_t k = inputs_of(p, s);
  const int64_t begin = item / p->count * FFN_CPU_PACKING_STEP, end = ffn_min(begin + FFN_CPU_PACKING_STEP, k);
  if (begin >= end) return;

  const ffn_dtype dtype = takes_pairs(s) ? FFN_FLOAT32 : product->x_dtype;
  ffn_operand piece = product->x;
  if (takes_pairs(s)) piece.row_stride /= 2;
  piece.data = ffn_element(piece.data, dtype, begin * piece.column_stride);
  if (product->groups.order) {
    float *gathered = p->worker_memory + worker * worker_floats(product);
    for (int64_t token = 0; token < s->tokens; token++) {
      const int64_t row = product->groups.order[s->first + token] / product->groups.rows_per_x;
      memcpy(ffn_element(gathered, dtype, token * FFN_CPU_PACKING_STEP),
             ffn_element(piece.data, dtype, row * piece.row_stride), (size_t)((end - begin) * ffn_dtype_bytes(dtype)));
    }
    piece = (ffn_operand){gathered, FFN_CPU_PACKING_STEP, 1};
  } else {
    piece.data = ffn_element(piece.data, dtype, s->first * piece.row_stride);
  }
  const ffn_format format = weight_for(p, s, 0).format;
  s->entry->kernel->pack(
      &(ffn_cpu_piece){dtype, format, piece, s->tokens, k, begin, end, s->packed, product->batch_invariant});
}

// Blocks differ in width by at most the kernel's row multiple.
static int64_t first_column_of(const strip *s, int64_t n, int64_t column_block) {
  const int64_t multiple = s->entry->kernel->row_multiple, units = ffn_ceil_div(n, multiple);
  const int64_t unit = column_block * (units / s->column_blocks) + ffn_min(column_block, units % s->column_blocks);
  return ffn_min(unit * multiple, n);
}

static void multiply_block(void *job, int64_t item, int worker) {
  const pass *p = job;
  const strip *s = &p->strips[p->count - 1];
  while (s->first_item > item) s--;
  const ffn_product *product = p->product;
  float *memory = p->worker_memory + worker * worker_floats(product);

  ffn_cpu_sums result = {.expert = s->expert,
                         .first_token = s->first,
                         .tokens = s->tokens,
                         .first_column = first_column_of(s, product->n, item - s->first_item),
                         .sums_step = p->interleaved ? 2 : 1};
  result.columns = first_column_of(s, product->n, item - s->first_item + 1) - result.first_column;
  result.sums_stride = padded(result.columns * result.sums_step) + FFN_CPU_PADDING / 2;  // spreads over cache sets
  result.sums[0] = memory;
  result.sums[1] = memory + (p->interleaved ? 1 : sums_floats(product));

  for (int slot = 0; slot < (p->interleaved ? 1 : ffn_weight_count(product)); slot++) {
    const ffn_weight_view weight = weight_for(p, s, slot);
    const ffn_cpu_block block = {.tokens = result.tokens,
                                 .rows = result.columns * result.sums_step,
                                 .k = inputs_of(p, s),
                                 .packed_x = s->packed,
                                 .weight = &weight,
                                 .expert = s->expert,
                                 .first_row = result.first_column * result.sums_step,
                                 .sums = memory + slot * sums_floats(product),
                                 .sums_stride = result.sums_stride,
                                 .scratch = memory + 2 * sums_floats(product),
                                 .batch_invariant = product->batch_invariant};
    if (block.k == 0)
      memset(block.sums, 0, (size_t)(block.tokens * block.sums_stride) * sizeof(float));
    else
      s->entry->kernel->multiply(&block);
  }
  s->entry->epilogue(product, &result);
}

static int64_t count_column_blocks(const pass *p, const strip *s) {
  const int64_t multiple = s->entry->kernel->row_multiple, units = ffn_ceil_div(p->product->n, multiple);
  // Dense columns are read in runs as long as the block is wide, so there fewer and wider blocks are faster.
  const bool wide = s->entry->kernel->takes_wide_blocks;
  const int64_t max_rows = (wide ? DENSE_COLUMNS_SUMS / s->tokens : FFN_CPU_MAX_ROWS) / (p->interleaved ? 2 : 1);
  const bool dense_rows = p->product->weight[0].column_stride == 1;
  const int64_t narrowest = dense_rows ? ffn_min(padded(s->tokens), NARROWEST_ROWS) : NARROWEST_COLUMNS;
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
    tokens += s->tokens;
  }
  const int packers = (int)ffn_min(p->workers, tokens * p->product->k / PACKING_PER_THREAD);
  ffn_cpu_parallel(p->context, packers, p->count * ffn_ceil_div(p->product->k, FFN_CPU_PACKING_STEP), pack_piece, p);
  ffn_cpu_parallel(p->context, p->workers, items, multiply_block, p);
  p->packed_tokens = p->count = 0;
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
    const int64_t tokens = ffn_min(size, rows - done), room = ffn_round_up(tokens, entry->kernel->token_multiple);
    if (p->count == PASS_STRIPS || p->packed_tokens + room > pass_tokens(p->product)) run_pass(p);
    p->strips[p->count++] = (strip){.first = first + done,
                                    .tokens = tokens,
                                    .expert = expert,
                                    .entry = entry,
                                    .packed = p->packed + p->packed_tokens * padded(p->product->k)};
    p->packed_tokens += room;
  }
}

ffn_status ffn_cpu_product(const ffn_context *context, const ffn_product *product, void *workspace) {
  pass p;  // not zeroed, since small calls would notice
  p.context = context;
  p.product = product;
  p.workers = worker_count(context, product);
  p.interleaved = ffn_columns_interleaved(product);
  p.packed = workspace;
  p.worker_memory = p.packed + pass_tokens(product) * padded(product->k);
  p.packed_tokens = p.count = 0;

  if (!product->groups.experts) add_group(&p, 0, 0, product->m);
  for (int32_t expert = 0; expert < product->groups.experts; expert++) {
    const ffn_group group = ffn_group_of(&product->groups, expert, product->m);
    add_group(&p, expert, group.first, group.rows);
  }
  run_pass(&p);
  return FFN_OK;
}
