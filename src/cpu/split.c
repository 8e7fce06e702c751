// Threads that share a few results would each read most of both operands. So a long k is split instead: each part is a
// product of its own, which one thread computes, and the parts' sums are added in order.
//
// The parts follow from the shape alone, so the bits do not depend on the number of threads.
#include "cpu/split.h"

#include <string.h>

#include "cpu/choice.h"
#include "cpu/product.h"
#include "cpu/room.h"
#include "cpu/threads.h"

enum {
  FEWEST_PARTS = 4,
  USUAL_PARTS = 16,
  MOST_PARTS = 64,
  SHALLOWEST_PART = 128,
  DEPTH_MULTIPLE = 32,  // which no kernel pads
  CACHED_X = 1 << 17,   // elements of a part's, which leave room for its weights in a second-level cache
  MOST_TOKENS = 512,
  MOST_SUMS = 1 << 20,  // of the usual parts together
  TILE_SUMS = 128,      // that are added and finished at a time
};

// What pays for waking other threads, and then for each of them: multiply-adds, and sums fetched from other cores.
enum { WORK_OF_A_SPLIT = 5 << 18, WORK_OF_A_PART = 1 << 17, SUMS_OF_A_TEAM = 1 << 13, SUMS_PER_THREAD = 1 << 10 };

typedef struct {
  const ffn_context *context;
  const ffn_product *product;
  int64_t parts, depth;
  float *sums;          // [part][weight][m][n]
  int64_t sums_floats;  // of one part and weight
  char *worker_memory;
  int64_t worker_bytes;
  const char *kernel;  // of the first part
  ffn_cpu_epilogue *epilogue;
  int64_t tile_tokens, tile_columns;
} split;

static const ffn_context ALONE = {.size = sizeof ALONE, .threads = 1};

// The inputs for each token and output from which splitting was measured to pay, on 16 cores. Threads that share the
// outputs read only a short piece of each dense column, but dense rows whole.
enum { INPUTS_PER_TOKEN = 12, INPUTS_PER_ROW = 16, INPUTS_PER_ROW_OF_COLUMNS = 4 };
enum { TOKENS_PER_OUTPUT = 48 };  // beyond which the weights are so small that each thread may as well read them all

// Zero for a product that is never split.
static int64_t most_tokens(const ffn_product *p) {
  if (p->k < (int64_t)FEWEST_PARTS * SHALLOWEST_PART || p->k / INPUTS_PER_ROW_OF_COLUMNS < p->n) return 0;
  if (p->groups.experts || p->norm.is_present || p->batch_invariant) return 0;
  if (ffn_has_quantized_weight(p) || p->weight[0].format.code != ffn_last_weight(p)->format.code) return 0;
  if (p->weight[0].column_stride != 1 && p->weight[0].row_stride != 1) return 0;
  const int64_t with_room = MOST_SUMS / USUAL_PARTS / (ffn_weight_count(p) * p->n);
  const int64_t worth_it = ffn_min(p->k / INPUTS_PER_TOKEN, TOKENS_PER_OUTPUT * p->n);
  return ffn_min(ffn_min(worth_it, with_room), MOST_TOKENS);
}

// Unbroken rows count for more the less x costs each thread, which is most if it is too large for each to pack.
static int64_t inputs_per_row(const ffn_product *p, int64_t tokens) {
  enum { FEW_TOKENS = 4, PADDED_TOKENS = 16 };
  const bool shares_x = tokens > FEW_TOKENS && p->k > FFN_CPU_OWN_PACKING / ffn_round_up(tokens, PADDED_TOKENS);
  return shares_x ? INPUTS_PER_ROW / 2 : INPUTS_PER_ROW + FEW_TOKENS * INPUTS_PER_ROW / tokens;
}

static double work_for(const ffn_product *p, int64_t tokens) {
  enum { WORK_OF_AN_ELEMENT = 8, LANES = 16, BFLOAT16_SPEED = 4 };
  const int64_t outputs = ffn_weight_count(p) * (p->weight[0].column_stride == 1 ? p->n : ffn_round_up(p->n, LANES));
  const int64_t products = tokens * outputs / (ffn_common_dtype(p) == FFN_BFLOAT16 ? BFLOAT16_SPEED : 1);
  return (double)p->k * (double)(products + WORK_OF_AN_ELEMENT * (tokens + outputs));
}

// Up to most_tokens, more tokens never get fewer parts.
static int count_parts(const ffn_product *p, int64_t tokens) {
  if (p->weight[0].column_stride == 1 && p->k / inputs_per_row(p, tokens) < p->n) return 1;
  const int64_t outputs = ffn_weight_count(p) * p->n;
  const double work = work_for(p, tokens);
  if (work < WORK_OF_A_SPLIT) return 1;
  int parts = FEWEST_PARTS;
  for (; parts < USUAL_PARTS; parts *= 2) {
    const bool halves_pay = work / parts >= 2 * WORK_OF_A_PART && p->k / parts >= 2 * (int64_t)SHALLOWEST_PART;
    if (!halves_pay) return parts;
  }
  for (; parts < MOST_PARTS; parts *= 2) {
    const bool x_is_cached = p->k / parts <= CACHED_X / tokens;
    const bool has_room_for_more = outputs * parts * MOST_TOKENS <= MOST_SUMS;
    if (x_is_cached || !has_room_for_more) break;
  }
  return parts;
}

// Of each part but the last, which takes what is left.
static int64_t depth_of(const ffn_product *p, int parts) {
  return ffn_round_up(ffn_ceil_div(p->k, parts), DEPTH_MULTIPLE);
}

// One weight's plain sums over inputs [begin, end).
static void describe_part(const ffn_product *p, int slot, int64_t begin, int64_t end, ffn_product *part) {
  const ffn_weight_view *weight = &p->weight[slot];
  *part = (ffn_product){.m = p->m,
                        .n = p->n,
                        .k = end - begin,
                        .x_dtype = p->x_dtype,
                        .may_quantize_x = p->may_quantize_x,
                        .x = p->x,
                        .weight = {*weight},
                        .groups.rows_per_x = 1,
                        .alpha = 1,
                        .out_dtype = FFN_FLOAT32,
                        .out_stride = p->n};
  if (begin == 0) return;
  part->x.data = ffn_element(p->x.data, p->x_dtype, begin * p->x.column_stride);
  part->weight[0].data = ffn_element(weight->data, ffn_native_dtype(weight->format), begin * weight->column_stride);
}

// No two parts share a cache line.
static int64_t sums_floats(const ffn_product *p) { return ffn_cpu_padded(p->m * p->n); }

static int64_t sums_bytes(const ffn_product *p, int parts) {
  return ffn_round_up(parts * ffn_weight_count(p) * sums_floats(p) * (int64_t)sizeof(float), FFN_WORKSPACE_ALIGNMENT);
}

// The last part is shallower, but may pack more tokens at a time.
static int64_t part_bytes(const ffn_product *p, int64_t depth) {
  ffn_product part;
  describe_part(p, 0, 0, depth, &part);
  const int64_t bytes = ffn_cpu_product_workspace(&ALONE, &part);
  part.k = (p->k - 1) % depth + 1;
  return ffn_round_up(ffn_max(bytes, ffn_cpu_product_workspace(&ALONE, &part)), FFN_WORKSPACE_ALIGNMENT);
}

static void keep_name(void *kept, const char *name) { *(const char **)kept = name; }

static void multiply_part(void *job, int64_t number, int worker) {
  split *s = job;
  const ffn_product *p = s->product;
  const int64_t begin = number * s->depth, end = ffn_min(begin + s->depth, p->k);
  ffn_context context = ALONE;
  context.max_tier = s->context->max_tier;
  context.user_data = (void *)&s->kernel;
  if (number == 0 && s->context->on_kernel) context.on_kernel = keep_name;  // the caller's is for the caller's thread
  for (int slot = 0; slot < ffn_weight_count(p); slot++) {
    ffn_product part;
    describe_part(p, slot, begin, end, &part);
    part.out = s->sums + (number * ffn_weight_count(p) + slot) * s->sums_floats;
    ffn_cpu_product(&context, &part, s->worker_memory + worker * s->worker_bytes);
  }
}

static void add_parts(const split *s, const float *restrict sums, int64_t count, float *restrict totals) {
  enum { LINE_FLOATS = 16 };
  const int64_t stride = ffn_weight_count(s->product) * s->sums_floats;
  for (int64_t part = 0; part < s->parts; part++)  // they come from other cores, and had better travel together
    for (int64_t i = 0; i < count; i += LINE_FLOATS) __builtin_prefetch(sums + part * stride + i, 0, 2);
  memcpy(totals, sums, (size_t)count * sizeof(float));
  for (int64_t part = 1; part < s->parts; part++)
    for (int64_t i = 0; i < count; i++) totals[i] += sums[part * stride + i];
}

// A tile is some whole rows or a piece of one, so its sums lie together.
static void finish_tile(void *job, int64_t tile, int worker) {
  const split *s = job;
  const ffn_product *p = s->product;
  const int64_t across = ffn_ceil_div(p->n, s->tile_columns);
  ffn_cpu_sums block = {.first_token = tile / across * s->tile_tokens,
                        .first_column = tile % across * s->tile_columns,
                        .sums_stride = p->n,
                        .sums_step = 1,
                        .scratch = (float *)(s->worker_memory + worker * s->worker_bytes)};
  block.tokens = ffn_min(s->tile_tokens, p->m - block.first_token);
  block.columns = ffn_min(s->tile_columns, p->n - block.first_column);
  const float *sums = s->sums + block.first_token * p->n + block.first_column;
  for (int slot = 0; slot < ffn_weight_count(p); slot++) {
    add_parts(s, sums + slot * s->sums_floats, block.tokens * block.columns, block.scratch);
    block.sums[slot] = block.scratch;
    block.scratch += TILE_SUMS + FFN_CPU_PADDING;
  }
  s->epilogue(p, &block);
}

static int64_t workspace_for(const ffn_context *context, const ffn_product *p, int parts) {
  if (parts < FEWEST_PARTS) return ffn_cpu_product_workspace(context, p);
  return sums_bytes(p, parts) + ffn_min(context->threads, parts) * part_bytes(p, depth_of(p, parts));
}

// Ten times the tokens may not be split, and still must not need more than ten times the workspace.
static int64_t tenth_for_tenfold(const ffn_context *context, const ffn_product *product) {
  ffn_product more = *product;
  more.m *= 10;
  return ffn_round_up(ffn_ceil_div(ffn_cpu_product_workspace(context, &more), 10), FFN_WORKSPACE_ALIGNMENT);
}

// It must serve fewer tokens too, which may have fewer and deeper parts.
int64_t ffn_cpu_split_workspace(const ffn_context *context, const ffn_product *product) {
  const int64_t most = ffn_min(most_tokens(product), product->m);
  if (most == 0) return ffn_cpu_product_workspace(context, product);
  int64_t bytes = product->m > most ? ffn_cpu_product_workspace(context, product) : tenth_for_tenfold(context, product);
  ffn_product fewer = *product;
  fewer.m = 0;
  while (fewer.m < most) {
    const int fewest_parts = count_parts(product, fewer.m + 1);
    fewer.m = ffn_min(ffn_max(2 * fewer.m, FFN_CPU_PADDING), most);
    for (int parts = count_parts(product, fewer.m); parts >= fewest_parts; parts /= 2)
      bytes = ffn_max(bytes, workspace_for(context, &fewer, parts));
  }
  return bytes;
}

ffn_status ffn_cpu_split_product(const ffn_context *context, const ffn_product *product, void *workspace) {
  const int parts = product->m <= most_tokens(product) ? count_parts(product, product->m) : 1;
  if (parts == 1) return ffn_cpu_product(context, product, workspace);
  const int64_t depth = depth_of(product, parts);
  split s = {.context = context,
             .product = product,
             .parts = ffn_ceil_div(product->k, depth),
             .depth = depth,
             .sums = workspace,
             .sums_floats = sums_floats(product),
             .worker_memory = (char *)workspace + sums_bytes(product, parts),
             .worker_bytes = part_bytes(product, depth),
             .epilogue = ffn_cpu_choose(context->max_tier, product, product->m)->epilogue,
             .tile_tokens = ffn_max(TILE_SUMS / product->n, 1),
             .tile_columns = ffn_min(TILE_SUMS, product->n)};
  const int workers = (int)ffn_min(context->threads, parts);
  ffn_cpu_parallel(context, workers, s.parts, multiply_part, &s);
  ffn_report_kernel(context, s.kernel);

  const int64_t tiles = ffn_ceil_div(product->m, s.tile_tokens) * ffn_ceil_div(product->n, s.tile_columns);
  const int64_t sums = sums_bytes(product, parts) / (int64_t)sizeof(float);
  const int adders = sums < SUMS_OF_A_TEAM ? 1 : (int)ffn_min(workers, sums / SUMS_PER_THREAD);
  ffn_cpu_parallel(context, adders, tiles, finish_tile, &s);
  return FFN_OK;
}
