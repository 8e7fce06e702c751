// Turns a block of float32 sums into output. Tails go through the same arithmetic as the body.
#include "cpu/kernels/gate.h"
#include "cpu/kernels/operand.h"

enum {
  NO_GATE = -1,
  TRANSPOSED_TOKENS = 32,  // at a time, which stay in the first-level cache
};

FFN_INLINE vec addend_at(const ffn_addend *addend, int64_t row, int64_t column, int64_t count) {
  const void *source =
      ffn_element(addend->data, addend->dtype, row * addend->row_stride + column * addend->column_stride);
  return WITH_DTYPE(vec_gather, addend->dtype, source, addend->column_stride, count);
}

FFN_INLINE vec biased_sums(const ffn_product *product, const ffn_cpu_sums *block, int slot, int64_t token,
                           int64_t column) {
  const int64_t count = block->columns - column;
  const float *sums = block->sums[slot] + token * block->sums_stride + column * block->sums_step;
  const vec scaled = vec_gather(FFN_FLOAT32, sums, block->sums_step, count) * vec_splat(product->alpha);
  const ffn_addend *bias = &product->bias[slot];
  if (!bias->data) return scaled;
  return scaled + addend_at(bias, block->expert, block->first_column + column, count);
}

FFN_INLINE int64_t out_row_of(const ffn_product *product, const ffn_cpu_sums *block, int64_t token) {
  const int64_t position = block->first_token + token;
  return product->groups.order ? product->groups.order[position] : position;
}

FFN_INLINE vec result_at(const ffn_product *product, const ffn_cpu_sums *block, int64_t token, int64_t column) {
  vec value = biased_sums(product, block, 0, token, column);
  if (product->activates)
    value =
        vec_gate(&product->gate, value, product->paired ? biased_sums(product, block, 1, token, column) : vec_splat(1));
  if (!product->residual.data) return value;
  const vec residual = addend_at(&product->residual, out_row_of(product, block, token), block->first_column + column,
                                 block->columns - column);
  return vec_fma(residual, vec_splat(product->beta), value);
}

FFN_INLINE char *out_row(const ffn_product *product, const ffn_cpu_sums *block, int64_t token) {
  const int64_t row = out_row_of(product, block, token);
  return ffn_element(product->out, product->out_dtype, row * product->out_stride + block->first_column);
}

// Rows that are short and far apart, which the processor would not prefetch by itself.
FFN_INLINE void prefetch_later_row(ffn_dtype dtype, const ffn_product *product, const ffn_cpu_sums *block,
                                   int64_t token) {
  enum { AHEAD = 4 };
  const bool rows_adjoin = block->columns == product->out_stride && !product->groups.order;
  if (rows_adjoin || token + AHEAD >= block->tokens) return;
  for (int64_t line = 0; line < block->columns * ffn_dtype_bytes(dtype); line += CACHE_LINE)
    prefetch_to_l2(out_row(product, block, token + AHEAD) + line);
}

FFN_INLINE void finish_fully(ffn_dtype dtype, ffn_product product, ffn_cpu_sums block) {
  for (int64_t token = 0; token < block.tokens; token++) {
    prefetch_later_row(dtype, &product, &block, token);
    char *out = out_row(&product, &block, token);
    for (int64_t column = 0; column < block.columns; column += LANES)
      vec_store_first(dtype, ffn_element(out, dtype, column), result_at(&product, &block, token, column),
                      block.columns - column);
  }
}

// One token's sums and the widened biases. What is absent is NULL.
typedef struct {
  const float *sums[2], *biases[2];
  float alpha;
} plain_row;

FFN_INLINE vec plus_bias(vec sums, const float *bias, int64_t column) {
  if (!bias) return sums;
  return sums + vec_load_floats(bias + column);
}

FFN_INLINE vec plain_result(int function, plain_row row, int64_t column) {
  const vec sums = vec_load_floats(row.sums[0] + column);
  if (function == NO_GATE) return plus_bias(sums * vec_splat(row.alpha), row.biases[0], column);
  const vec activated = vec_activate(function, plus_bias(sums, row.biases[0], column));
  if (!row.sums[1]) return activated;
  return activated * plus_bias(vec_load_floats(row.sums[1] + column), row.biases[1], column);
}

FFN_INLINE void finish_row(ffn_dtype dtype, int function, plain_row row, void *out, int64_t columns) {
  int64_t column = 0;
  for (; function == NO_GATE && column + 2 * (int64_t)LANES <= columns; column += 2 * (int64_t)LANES)
    vec_store_two(dtype, ffn_element(out, dtype, column), plain_result(function, row, column),
                  plain_result(function, row, column + LANES));
  for (; column < columns; column += LANES)
    vec_store_first(dtype, ffn_element(out, dtype, column), plain_result(function, row, column), columns - column);
}

FFN_INLINE void finish_rows(ffn_dtype dtype, int function, const ffn_product *product, ffn_cpu_sums block,
                            plain_row row) {
  for (int64_t token = 0; token < block.tokens; token++) {
    prefetch_later_row(dtype, product, &block, token);
    row.sums[0] = block.sums[0] + token * block.sums_stride;
    row.sums[1] = product->paired ? block.sums[1] + token * block.sums_stride : NULL;
    finish_row(dtype, function, row, out_row(product, &block, token), block.columns);
  }
}

// Takes its room from the block's scratch. NULL for an absent bias.
static const float *widened_bias(const ffn_addend *bias, ffn_cpu_sums *block) {
  if (!bias->data) return NULL;
  float *widened = block->scratch;
  block->scratch += ffn_round_up(block->columns, LANES);
  for (int64_t column = 0; column < block->columns; column += LANES)
    vec_store_floats(widened + column,
                     addend_at(bias, block->expert, block->first_column + column, block->columns - column));
  return widened;
}

// The usual case, with no residual and no special gate.
FFN_INLINE void finish_plainly(ffn_dtype dtype, const ffn_product *product, ffn_cpu_sums block) {
  plain_row row = {.alpha = product->alpha};
  for (int slot = 0; slot < ffn_weight_count(product); slot++)
    row.biases[slot] = widened_bias(&product->bias[slot], &block);
  const int wanted = product->activates ? (int)product->gate.function : NO_GATE;
  UNROLL
  for (int function = NO_GATE; function < FFN_FUNCTION_COUNT; function++)
    if (function == wanted) finish_rows(dtype, function, product, block, row);
}

// Structs are passed by value, so that the compiler knows that the stores leave them alone.
static void finish(const ffn_product *product, const ffn_cpu_sums *block) {
  const bool has_plain_gate = !product->activates || (product->gate.plain && product->alpha == 1);
  if (has_plain_gate && block->sums_step == 1 && !product->residual.data)
    WITH_DTYPE(finish_plainly, product->out_dtype, product, *block);
  else
    WITH_DTYPE(finish_fully, product->out_dtype, *product, *block);
}

// Rows of a few columns would leave most lanes idle.
static bool joins_rows(const ffn_product *product, const ffn_cpu_sums *block) {
  const bool rows_adjoin = block->columns == product->out_stride && !product->groups.order;
  return rows_adjoin && block->columns <= LANES / 2 && block->tokens >= LANES && !product->residual.data;
}

// Writes one weight's sums with no gaps between the tokens, times alpha and plus the bias.
static void join_rows(const ffn_product *product, ffn_cpu_sums block, int slot, float *joined) {
  const float *sums = block.sums[slot], *bias = widened_bias(&product->bias[slot], &block), alpha = product->alpha;
  if (block.sums_step == 1) {
    for (int64_t token = 0; token < block.tokens; token++)
      vec_store_floats(joined + token * block.columns,
                       plus_bias(vec_load_floats(sums + token * block.sums_stride) * vec_splat(alpha), bias, 0));
    return;
  }
  for (int64_t column = 0; column < block.columns; column++, sums += block.sums_step) {
    const float addend = bias ? bias[column] : -0.0F;  // which changes no sum
    for (int64_t token = 0; token < block.tokens; token++)
      joined[token * block.columns + column] = sums[token * block.sums_stride] * alpha + addend;
  }
  vec_store_floats(joined + block.tokens * block.columns, vec_zero());
}

static void finish_as_one_row(const ffn_product *product, ffn_cpu_sums block) {
  ffn_product rest = *product;
  ffn_cpu_sums row = {.tokens = 1,
                      .first_column = block.first_token * block.columns + block.first_column,
                      .columns = block.tokens * block.columns,
                      .sums_step = 1};
  for (int slot = 0; slot < ffn_weight_count(product); slot++) {
    float *joined = block.scratch;
    block.scratch += ffn_round_up(row.columns, LANES) + LANES;
    join_rows(product, block, slot, joined);
    row.sums[slot] = joined;
    rest.bias[slot].data = NULL;
  }
  rest.alpha = 1;
  finish(&rest, &row);
}

static void finish_transposed(const ffn_product *product, const ffn_cpu_sums *block) {
  ffn_cpu_sums piece = *block;
  piece.sums_step = 1;
  piece.sums_stride = ffn_round_up(block->columns, LANES);
  const int64_t floats = TRANSPOSED_TOKENS * piece.sums_stride;
  piece.scratch = block->scratch + 2 * floats;
  for (int64_t token = 0; token < block->tokens; token += TRANSPOSED_TOKENS) {
    piece.first_token = block->first_token + token;
    piece.tokens = ffn_min(TRANSPOSED_TOKENS, block->tokens - token);
    for (int slot = 0; slot < ffn_weight_count(product); slot++) {
      float *rows = block->scratch + slot * floats;
      const ffn_operand sums = {block->sums[slot] + token, 1, block->sums_step};
      widen(FFN_FLOAT32, sums, piece.tokens, piece.columns, rows, piece.sums_stride);
      piece.sums[slot] = rows;
    }
    finish(product, &piece);
  }
}

void SIMD(ffn_cpu_epilogue)(const ffn_product *product, const ffn_cpu_sums *block) {
  if (joins_rows(product, block))
    finish_as_one_row(product, *block);
  else if (block->sums_stride == 1)
    finish_transposed(product, block);
  else
    finish(product, block);
}
