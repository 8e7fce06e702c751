#include "cpu/strip.h"

#include <string.h>

#include "cpu/features.h"
#include "cpu/float_mode.h"

// The floats that a worker may pack a lone token into, for quantised weights. Such a block needs only the start of the
// scratch, for its sums and then for two biases and a row of the epilogue.
enum { LONE_PACKING = FFN_CPU_MAX_ROWS * FFN_CPU_SCRATCH_ROW };
_Static_assert(3 * FFN_CPU_MAX_ROWS <= FFN_CPU_OWN_PACKING, "the start of the scratch stays free");

// A kernel that takes pairs sees each as one float32.
static bool takes_pairs(const ffn_cpu_strip *s) { return s->entry->need == FFN_BFLOAT16_PAIRS; }

static int64_t inputs_of(const ffn_cpu_plan *p, const ffn_cpu_strip *s) {
  return takes_pairs(s) ? p->product->k / 2 : p->product->k;
}

// A weight as a strip's kernel sees it. If gate and up are interleaved, slot 0 is both.
static const ffn_weight_view *weight_for(const ffn_cpu_plan *p, const ffn_cpu_strip *s, int slot,
                                         ffn_weight_view *copy) {
  if (!p->interleaved && !takes_pairs(s)) return &p->product->weight[slot];
  *copy = p->product->weight[slot];
  if (p->interleaved) copy->row_stride = 1;
  if (!takes_pairs(s)) return copy;
  copy->format = ffn_format_of(FFN_FLOAT32);
  copy->expert_stride /= 2;
  copy->row_stride /= 2;
  return copy;
}

int64_t ffn_cpu_packed_tokens(const ffn_cpu_kernel *kernel, int64_t tokens) {
  return ffn_max(ffn_round_up(tokens, kernel->token_multiple), kernel->lone_room);
}

static int64_t packed_floats(const ffn_cpu_plan *p, const ffn_cpu_kernel *kernel, int64_t tokens) {
  return ffn_cpu_packed_tokens(kernel, tokens) * p->room.token_floats;
}

// For a small x, that takes less time than waking the workers once more, and than fetching what other cores have
// packed. It lies behind a worker's scratch, into which a lone token's may reach.
bool ffn_cpu_workers_pack(const ffn_cpu_plan *p, const ffn_cpu_kernel *kernel, int64_t tokens) {
  const int64_t floats = p->packings * packed_floats(p, kernel, tokens);
  if (!ffn_has_quantized_weight(p->product)) return floats <= FFN_CPU_OWN_PACKING;
  return tokens == 1 && kernel->lone_room && floats <= LONE_PACKING;
}

static float *packed_for(const ffn_cpu_plan *p, const ffn_cpu_strip *s, int slot, float *memory) {
  const bool second = slot && p->packings == 2;
  if (s->packed) return s->packed + second * p->room.packing_floats;
  return memory + p->room.packing_end - (1 + second) * packed_floats(p, s->entry->kernel, s->tokens);
}

static bool needs_prologue(const ffn_product *product, const ffn_cpu_entry *entry, int slot) {
  return product->groups.order || product->weight[slot].permutation.data || product->norm.is_present ||
         ffn_cpu_operand_dtype(entry, product) != product->x_dtype;
}

// Packing such a token would merely copy it.
static bool is_lone_token_of_words(const ffn_product *product, const ffn_cpu_entry *entry) {
  const bool in_words = ffn_common_dtype(product) == FFN_FLOAT32 || entry->need == FFN_BFLOAT16_ROWS;
  return product->m == 1 && in_words;
}

// Packing pays only where many blocks would each have much of x to read.
bool ffn_cpu_skips_packing(const ffn_cpu_plan *p, const ffn_cpu_entry *entry) {
  const ffn_product *product = p->product;
  const int64_t longest_k = ffn_common_dtype(product) == FFN_FLOAT32 ? FFN_CPU_MODEST_K : FFN_CPU_SHORT_K;
  const bool is_read_little = product->k <= longest_k || ffn_cpu_is_narrow(product, product->m);
  const bool suits_kernel = entry->kernel->takes_unpacked_x
                                ? is_read_little
                                : entry->kernel->takes_lone_words && is_lone_token_of_words(product, entry);
  return suits_kernel && product->x.column_stride == 1 && !needs_prologue(product, entry, 0) &&
         !needs_prologue(product, entry, product->paired);
}

// Columns [begin, end) of a strip's x, where they lie or else as the prologue copies them.
static ffn_operand x_of(const ffn_cpu_plan *p, const ffn_cpu_strip *s, int slot, int64_t begin, int64_t end,
                        float *memory) {
  const ffn_product *product = p->product;
  const ffn_list *permutation = &product->weight[slot].permutation;
  const ffn_dtype dtype = ffn_cpu_operand_dtype(s->entry, product);
  ffn_operand x = product->x;
  if (p->unswapped) x.data = p->unswapped->weight[slot].data;  // gate or up, which lie alike
  const bool lacks_pairs = takes_pairs(s) && (x.column_stride != 1 || x.row_stride % 2);
  if (!needs_prologue(product, s->entry, slot) && !lacks_pairs) {
    x.data = ffn_element(x.data, dtype, s->first * x.row_stride + begin * x.column_stride);
    return x;
  }
  const int32_t *columns = permutation->data;
  const ffn_cpu_copy copy = {.product = product,
                             .x = x,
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

static void pack_columns(const ffn_cpu_plan *p, const ffn_cpu_strip *s, int slot, int64_t begin, int64_t columns,
                         float *memory) {
  const ffn_product *product = p->product;
  ffn_cpu_piece piece = {.x_dtype = takes_pairs(s) ? FFN_FLOAT32 : ffn_cpu_operand_dtype(s->entry, product),
                         .weight = &product->weight[slot],
                         .tokens = s->tokens,
                         .k = inputs_of(p, s),
                         .begin = begin,
                         .packed = packed_for(p, s, slot, memory),
                         .batch_invariant = product->batch_invariant};
  piece.end = ffn_min(begin + columns, piece.k);
  if (piece.begin >= piece.end) return;

  const int64_t elements = takes_pairs(s) ? 2 : 1;  // in each of the kernel's columns
  piece.x = x_of(p, s, slot, piece.begin * elements, piece.end * elements, memory);
  piece.x.row_stride /= elements;
  s->entry->kernel->pack(&piece);
}

void ffn_cpu_pack_piece(const ffn_cpu_plan *p, const ffn_cpu_strip *s, int slot, int64_t begin, int worker) {
  pack_columns(p, s, slot, begin, FFN_CPU_PACKING_STEP, ffn_cpu_memory_of(p, worker));
}

void ffn_cpu_pack_strip(const ffn_cpu_plan *p, const ffn_cpu_strip *s, int worker) {
  if (ffn_cpu_skips_packing(p, s->entry)) return;
  // A lone token is packed a whole vector of units at a time.
  const int64_t step = s->tokens == 1 && s->entry->kernel->lone_room ? FFN_CPU_MOST_COPIED : FFN_CPU_PACKING_STEP;
  for (int slot = 0; slot < p->packings; slot++)
    for (int64_t begin = 0; begin < p->product->k; begin += step)
      pack_columns(p, s, slot, begin, step, ffn_cpu_memory_of(p, worker));
}

// Blocks differ in width by at most the kernel's row multiple.
static int64_t first_column_of(const ffn_cpu_strip *s, int64_t n, int64_t column_block) {
  const int64_t multiple = s->entry->kernel->row_multiple, units = ffn_ceil_div(n, multiple);
  const int64_t unit = column_block * (units / s->column_blocks) + ffn_min(column_block, units % s->column_blocks);
  return ffn_min(unit * multiple, n);
}

static ffn_cpu_sums transposed(ffn_cpu_sums sums) {
  return (ffn_cpu_sums){.first_token = sums.first_column,
                        .tokens = sums.columns,
                        .first_column = sums.first_token,
                        .columns = sums.tokens,
                        .sums = {sums.sums[0], sums.sums[1]},
                        .sums_stride = sums.sums_step,
                        .sums_step = sums.sums_stride,
                        .scratch = sums.scratch};
}

bool ffn_cpu_skips_epilogue(const ffn_cpu_plan *p, const ffn_cpu_kernel *kernel) {
  const ffn_product *product = p->product;
  const bool only_adds_bias = !product->activates && product->alpha == 1 && !product->residual.data;
  return kernel->writes_output && only_adds_bias && !p->unswapped && !product->groups.order && product->k > 0;
}

// Wide blocks give longer runs of dense columns and of the output, and spread a block's start over more short rows.
int64_t ffn_cpu_fewest_blocks(const ffn_cpu_plan *p, const ffn_cpu_kernel *kernel, int64_t tokens) {
  if (p->product->k <= FFN_CPU_SHORT_K && ffn_cpu_skips_epilogue(p, kernel)) return 1;
  const int64_t rows = kernel->takes_wide_blocks ? FFN_CPU_WIDE_SUMS / tokens : FFN_CPU_MAX_ROWS;
  const int64_t widest = rows / (p->interleaved ? 2 : 1) / kernel->row_multiple * kernel->row_multiple;
  return ffn_ceil_div(p->product->n, widest);
}

static ffn_cpu_output output_for(const ffn_product *p, const ffn_cpu_sums *block) {
  ffn_addend bias = p->bias[0];
  if (bias.data)
    bias.data =
        ffn_element(bias.data, bias.dtype, block->expert * bias.row_stride + block->first_column * bias.column_stride);
  void *data = ffn_element(p->out, p->out_dtype, block->first_token * p->out_stride + block->first_column);
  return (ffn_cpu_output){data, p->out_dtype, p->out_stride, bias};
}

// The bfloat16 instructions take subnormal numbers as zero. Beside them, kernels that widen do the same, since Intel's
// cores would take many times as long over such weights.
static void multiply(const ffn_cpu_plan *p, const ffn_cpu_entry *entry, const ffn_cpu_block *block) {
  const bool widens = !(entry->features & (FFN_HAS_AMX | FFN_HAS_AVX512_BF16));
  const bool flushes =
      p->context->max_tier >= FFN_TIER_AVX512_BF16 && widens && ffn_common_dtype(p->product) == FFN_BFLOAT16;
  if (flushes) ffn_set_float_mode(FFN_FLUSHING_FLOAT_MODE);
  entry->kernel->multiply(block);
  if (flushes) ffn_set_float_mode(FFN_DEFAULT_FLOAT_MODE);
}

void ffn_cpu_multiply_strip(const ffn_cpu_plan *p, const ffn_cpu_strip *s, int64_t begin, int64_t end, int worker) {
  const ffn_product *product = p->product;
  float *memory = ffn_cpu_memory_of(p, worker);
  ffn_cpu_sums result = {.expert = s->expert,
                         .first_token = s->first,
                         .tokens = s->tokens,
                         .first_column = first_column_of(s, product->n, begin),
                         .sums = {memory, memory + (p->interleaved ? 1 : p->room.sums_floats)},
                         .sums_step = p->interleaved ? 2 : 1,
                         .scratch = memory + p->room.scratch};
  result.columns = first_column_of(s, product->n, end) - result.first_column;
  // The half spreads the tokens over the cache's sets.
  result.sums_stride = ffn_cpu_padded(result.columns * result.sums_step) + FFN_CPU_PADDING / 2;
  const bool skips_packing = ffn_cpu_skips_packing(p, s->entry);
  const bool skips_epilogue = ffn_cpu_skips_epilogue(p, s->entry->kernel);
  ffn_cpu_output output;
  if (skips_epilogue) output = output_for(product, &result);

  for (int slot = 0; slot < (p->interleaved ? 1 : ffn_weight_count(product)); slot++) {
    ffn_weight_view copy;
    const ffn_cpu_block block = {.tokens = result.tokens,
                                 .rows = result.columns * result.sums_step,
                                 .k = inputs_of(p, s),
                                 .n = product->n,
                                 .packed_x = skips_packing ? NULL : packed_for(p, s, slot, memory),
                                 .x = skips_packing ? x_of(p, s, slot, 0, product->k, memory) : (ffn_operand){0},
                                 .x_dtype = product->x_dtype,
                                 .weight = weight_for(p, s, slot, &copy),
                                 .expert = s->expert,
                                 .first_row = result.first_column * result.sums_step,
                                 .sums = memory + slot * p->room.sums_floats,
                                 .sums_stride = result.sums_stride,
                                 .output = skips_epilogue ? &output : NULL,
                                 .units = memory + p->room.units,
                                 .scratch = memory + p->room.scratch,
                                 .batch_invariant = product->batch_invariant,
                                 .streams_to_l1 = ffn_cpu_streams_to_l1()};
    if (block.k == 0)
      memset(block.sums, 0, (size_t)(block.tokens * block.sums_stride) * sizeof(float));
    else
      multiply(p, s->entry, &block);
  }
  if (skips_epilogue) return;
  if (p->unswapped) result = transposed(result);
  s->entry->epilogue(p->unswapped ? p->unswapped : product, &result);
}
