// Cuts a product into blocks of tokens and output columns, and shares the blocks among threads.
//
// Tokens are taken a pass at a time. A pass packs its x once, at the head of the workspace. Each worker's sums and
// scratch follow.
#include "cpu/product.h"

#include <string.h>

#include "core/backend.h"
#include "cpu/choice.h"
#include "cpu/threads.h"

enum {
  PASS_TOKENS = 4 * FFN_CPU_MAX_TOKENS,
  WORK_PER_THREAD = 1 << 16,     // multiply-adds that pay for waking one more thread
  PACKING_PER_THREAD = 1 << 15,  // elements of x, likewise
  BLOCKS_PER_WORKER = 4,         // so that one slow block does not leave the other workers idle
  DENSE_COLUMNS_SUMS = 8192,  // floats of sums in a block of the axpy kernel, which must stay in the first-level cache
};

static int worker_count(const ffn_context *context, const ffn_product *product) {
  const double work = (double)ffn_max(product->m, 2) * (double)product->n * (double)ffn_max(product->k, 16);
  return work >= (double)context->threads * WORK_PER_THREAD ? context->threads
                                                            : (int)ffn_max((int64_t)work / WORK_PER_THREAD, 1);
}

static int64_t padded(int64_t count) { return ffn_round_up(count, FFN_CPU_PADDING); }
static int64_t packed_floats(int64_t tokens, int64_t k) { return padded(tokens) * padded(k); }

// Room for one weight's sums.
static int64_t sums_floats(const ffn_product *product) {
  const int64_t columns = ffn_min(padded(product->n), FFN_CPU_MAX_ROWS) + FFN_CPU_PADDING;
  return ffn_max(ffn_min(product->m, FFN_CPU_MAX_TOKENS) * columns, 2 * (int64_t)DENSE_COLUMNS_SUMS);
}

static int64_t worker_floats(const ffn_product *product) {
  const int64_t scratch_row = FFN_CPU_SCRATCH_ROW + padded(ffn_min(product->m, FFN_CPU_MAX_TOKENS));
  return 2 * sums_floats(product) + FFN_CPU_MAX_ROWS * scratch_row;
}

int64_t ffn_cpu_product_workspace(const ffn_context *context, const ffn_product *product) {
  const int64_t packed = packed_floats(ffn_min(product->m, PASS_TOKENS), product->k);
  return (packed + worker_count(context, product) * worker_floats(product)) * (int64_t)sizeof(float);
}

typedef struct {
  const ffn_product *product;
  const ffn_cpu_entry *entry;
  bool interleaved;  // gate and up are multiplied as one weight
  int64_t first_token, tokens, block_tokens, token_blocks;
  int64_t column_blocks;
  float *packed, *worker_memory;
} pass;

static int64_t tokens_in(const pass *p, int64_t token_block) {
  return ffn_min(p->block_tokens, p->tokens - token_block * p->block_tokens);
}

static float *packed_block(const pass *p, int64_t token_block) {
  return p->packed + token_block * packed_floats(p->block_tokens, p->product->k);
}

static void pack_piece(void *job, int64_t item, int worker) {
  (void)worker;
  const pass *p = job;
  const ffn_product *product = p->product;
  const int64_t token_block = item % p->token_blocks, begin = item / p->token_blocks * FFN_CPU_PACKING_STEP;
  ffn_operand x = product->x;
  x.data = ffn_element(x.data, product->dtype, (p->first_token + token_block * p->block_tokens) * x.row_stride);
  p->entry->kernel->pack(product->dtype, x, tokens_in(p, token_block), product->k, begin,
                         ffn_min(begin + FFN_CPU_PACKING_STEP, product->k), packed_block(p, token_block));
}

// Blocks differ in width by at most the kernel's row multiple.
static int64_t first_column_of(const pass *p, int64_t column_block) {
  const int64_t multiple = p->entry->kernel->row_multiple, units = ffn_ceil_div(p->product->n, multiple);
  const int64_t unit = column_block * (units / p->column_blocks) + ffn_min(column_block, units % p->column_blocks);
  return ffn_min(unit * multiple, p->product->n);
}

static void multiply_block(void *job, int64_t item, int worker) {
  const pass *p = job;
  const ffn_product *product = p->product;
  const int64_t token_block = item / p->column_blocks, column_block = item % p->column_blocks;
  float *memory = p->worker_memory + worker * worker_floats(product);

  ffn_cpu_sums result = {.first_token = p->first_token + token_block * p->block_tokens,
                         .tokens = tokens_in(p, token_block),
                         .first_column = first_column_of(p, column_block),
                         .sums_step = p->interleaved ? 2 : 1};
  result.columns = first_column_of(p, column_block + 1) - result.first_column;
  result.sums_stride = padded(result.columns * result.sums_step) + FFN_CPU_PADDING / 2;  // spreads over cache sets
  result.sums[0] = memory;
  result.sums[1] = memory + (p->interleaved ? 1 : sums_floats(product));

  for (int slot = 0; slot < (p->interleaved ? 1 : ffn_weight_count(product)); slot++) {
    ffn_cpu_block block = {.dtype = product->dtype,
                           .tokens = result.tokens,
                           .rows = result.columns * result.sums_step,
                           .k = product->k,
                           .packed_x = packed_block(p, token_block),
                           .weight = product->weight[slot],
                           .sums = memory + slot * sums_floats(product),
                           .sums_stride = result.sums_stride,
                           .scratch = memory + 2 * sums_floats(product)};
    if (product->k == 0) {
      memset(block.sums, 0, (size_t)(block.tokens * block.sums_stride) * sizeof(float));
      continue;
    }
    block.weight.data = ffn_element(block.weight.data, product->dtype, result.first_column * block.weight.row_stride);
    block.weight.row_stride /= result.sums_step;
    p->entry->kernel->multiply(&block);
  }
  p->entry->epilogue(product, &result);
}

static int64_t count_column_blocks(const pass *p, int workers) {
  const int64_t multiple = p->entry->kernel->row_multiple, units = ffn_ceil_div(p->product->n, multiple);
  // Dense columns are read in runs as long as the block is wide, so there fewer and wider blocks are faster.
  const bool wide = p->entry->need == FFN_DENSE_COLUMNS;
  const int64_t max_rows = (wide ? DENSE_COLUMNS_SUMS / p->tokens : FFN_CPU_MAX_ROWS) / (p->interleaved ? 2 : 1);
  // Each block reads all of its x, so it is not made narrower than it is tall merely for balance.
  const int64_t spare =
      wide || workers == 1 ? 1 : ffn_min(BLOCKS_PER_WORKER, p->product->n / (workers * p->block_tokens));
  const int64_t wanted = ffn_ceil_div(workers * ffn_max(spare, 1), p->token_blocks);
  const int64_t blocks = ffn_max(ffn_ceil_div(units, max_rows / multiple), wanted);
  return ffn_min(p->token_blocks == 1 ? ffn_round_up(blocks, workers) : blocks, units);
}

static ffn_product as_pairs(ffn_product product) {
  product.dtype = FFN_FLOAT32;
  product.k /= 2;
  product.x.row_stride /= 2;
  product.weight[0].row_stride /= 2;
  product.weight[1].row_stride /= 2;
  return product;
}

ffn_status ffn_cpu_product(const ffn_context *context, const ffn_product *product, void *workspace) {
  const int workers = worker_count(context, product);
  const ffn_cpu_entry *entry = ffn_cpu_choose(context->max_tier, product);
  const ffn_product operands = entry->need == FFN_BFLOAT16_PAIRS ? as_pairs(*product) : *product;
  product = &operands;
  pass p = {.product = product, .entry = entry, .interleaved = ffn_columns_interleaved(product), .packed = workspace};
  p.worker_memory = p.packed + packed_floats(ffn_min(product->m, PASS_TOKENS), product->k);
  ffn_report_kernel(context, p.entry->name);

  // Passes and blocks are of even size, so that a few tokens left over never cost a reading of all the weights.
  const int64_t pass_tokens = padded(ffn_ceil_div(product->m, ffn_ceil_div(product->m, PASS_TOKENS)));
  for (; p.first_token < product->m; p.first_token += pass_tokens) {
    p.tokens = ffn_min(pass_tokens, product->m - p.first_token);
    p.block_tokens = padded(ffn_ceil_div(p.tokens, ffn_ceil_div(p.tokens, FFN_CPU_MAX_TOKENS)));
    p.token_blocks = ffn_ceil_div(p.tokens, p.block_tokens);
    p.column_blocks = count_column_blocks(&p, workers);

    const int packers = (int)ffn_min(workers, p.tokens * product->k / PACKING_PER_THREAD);
    ffn_cpu_parallel(context, packers, p.token_blocks * ffn_ceil_div(product->k, FFN_CPU_PACKING_STEP), pack_piece, &p);
    ffn_cpu_parallel(context, workers, p.token_blocks * p.column_blocks, multiply_block, &p);
  }
  return FFN_OK;
}
