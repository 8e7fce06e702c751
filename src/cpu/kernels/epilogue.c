// Turns a block of float32 sums into output. Tails go through the same arithmetic as the body.
#include "cpu/kernels/gate.h"
#include "cpu/kernels/operand.h"

enum {
  NO_GATE = -1,
  PASS = 12,               // vectors
  TRANSPOSED_TOKENS = 32,  // at a time, which stay in the first-level cache
};

FFN_INLINE vec addend_at(const ffn_addend *addend, int64_t row, int64_t column, int64_t count) {
  const void *source =
      ffn_element(addend->data, addend->dtype, row * addend->row_stride + column * addend->column_stride);
  return WITH_DTYPE(vec_gather, addend->dtype, source, addend->column_stride, count);
}

FFN_INLINE int64_t out_row_of(const ffn_product *product, const ffn_cpu_sums *block, int64_t token) {
  const int64_t position = block->first_token + token;
  return product->groups.order ? product->groups.order[position] : position;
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

// One token's sums and the widened biases. What is absent is NULL.
typedef struct {
  const float *sums[2], *biases[2];
  float alpha;
  bool is_hidden;
  vec *held;  // room for a pass
} row_sums;

FFN_INLINE vec plus_bias(vec sums, const float *bias, int64_t column) {
  if (!bias) return sums;
  return sums + vec_load_floats(bias + column);
}

FFN_INLINE vec gates_at(row_sums row, int64_t column) {
  return plus_bias(vec_load_floats(row.sums[0] + column), row.biases[0], column);
}

// `power` is that of a smooth function.
FFN_INLINE vec plain_result(int function, bool has_far, row_sums row, int64_t column, const vec *power) {
  if (function == NO_GATE)
    return plus_bias(vec_load_floats(row.sums[0] + column) * vec_splat(row.alpha), row.biases[0], column);
  const vec g = gates_at(row, column);
  const vec u = row.sums[1] ? plus_bias(vec_load_floats(row.sums[1] + column), row.biases[1], column) : vec_splat(1);
  const vec result = plain_gate(function, has_far, g, is_smooth(function) ? *power : vec_zero(), u);
  return has_far && row.is_hidden ? for_hidden_layer(function, g, result) : result;
}

// Columns [begin, end), which are at most PASS vectors. Each step of a smooth function has a loop of its own, since the
// whole chain is too long for the processor to overlap with the next. Declines if it meets far gates that it was not
// told of.
FFN_INLINE bool try_pass(ffn_dtype dtype, int function, bool has_far, row_sums row, void *out, int64_t begin,
                         int64_t end) {
  vec *const held = row.held, *next = held;
  if (function != NO_GATE && is_smooth(function)) {
    vec farthest = vec_zero();
    for (int64_t column = begin; column < end; column += LANES) {
      const vec g = gates_at(row, column);
      farthest = farther_of(farthest, g);
      *next++ = smooth_exponent(function, has_far, g);
    }
    if (!has_far && is_far(function, farthest)) return false;
    next = held;
    for (int64_t column = begin; column < end; column += LANES, next++) *next = smooth_power(function, has_far, *next);
  }
  int64_t column = begin;
  for (next = held; column + LANES < end; column += 2 * (int64_t)LANES, next += 2)
    vec_store_two(dtype, ffn_element(out, dtype, column), plain_result(function, has_far, row, column, next),
                  plain_result(function, has_far, row, column + LANES, next + 1), end - column);
  if (column >= end) return true;
  const vec last = plain_result(function, has_far, row, column, next);
  vec_store_two(dtype, ffn_element(out, dtype, column), last, last, end - column);
  return true;
}

FFN_INLINE void finish_row(ffn_dtype dtype, int function, row_sums row, void *out, int64_t columns) {
  for (int64_t begin = 0; begin < columns; begin += (int64_t)PASS * LANES) {
    const int64_t end = ffn_min(begin + (int64_t)PASS * LANES, columns);
    if (!try_pass(dtype, function, false, row, out, begin, end)) try_pass(dtype, function, true, row, out, begin, end);
  }
}

FFN_INLINE void finish_rows(ffn_dtype dtype, int function, const ffn_product *product, ffn_cpu_sums block,
                            row_sums row) {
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
FFN_INLINE void finish_plainly(ffn_dtype dtype, const ffn_product *product, ffn_cpu_sums block, row_sums row) {
  row.held = (vec *)block.scratch;
  const int wanted = product->activates ? (int)product->gate.function : NO_GATE;
  UNROLL
  for (int function = NO_GATE; function < FFN_FUNCTION_COUNT; function++)
    if (function == wanted) finish_rows(dtype, function, product, block, row);
}

// One weight's sums from `column` on, times alpha and plus the bias.
FFN_INLINE void load_values(const ffn_cpu_sums *block, row_sums row, int slot, int64_t token, int64_t column,
                            vec *values, int vectors) {
  const bool interleaved = block->sums_step == 2;
  const float *sums = block->sums[interleaved ? 0 : slot] + token * block->sums_stride;
  for (int i = 0; i < vectors; i++, column += LANES) {
    const float *at = sums + column * block->sums_step;
    vec own = vec_load_floats(at);
    if (interleaved) own = vec_unzip(own, vec_load_floats(at + LANES), slot);
    values[i] = plus_bias(own * vec_splat(row.alpha), row.biases[slot], column);
  }
}

FFN_INLINE void add_residual(const ffn_product *product, const ffn_cpu_sums *block, int64_t token, int64_t column,
                             vec *values, int vectors) {
  const ffn_addend residual = product->residual;
  const int64_t row = out_row_of(product, block, token);
  for (int i = 0; i < vectors; i++, column += LANES) {
    const vec addend = addend_at(&residual, row, block->first_column + column, block->columns - column);
    values[i] = vec_fma(addend, vec_splat(product->beta), values[i]);
  }
}

FFN_INLINE void finish_fully(ffn_dtype dtype, const ffn_product *product, ffn_cpu_sums block, row_sums row) {
  gate_operands o;
  // A lone weight's ups stay 1, since its gate may have no up_limit or up_offset.
  for (int i = 0; i < GATE_VECTORS; i++) o.u[i] = vec_splat(1);
  for (int64_t token = 0; token < block.tokens; token++) {
    prefetch_later_row(dtype, product, &block, token);
    char *out = out_row(product, &block, token);
    for (int64_t column = 0; column < block.columns;) {
      const int vectors = gate_vectors_for(block.columns - column);
      load_values(&block, row, 0, token, column, o.g, vectors);
      if (product->paired) load_values(&block, row, 1, token, column, o.u, vectors);
      if (product->activates) apply_gate(&product->gate, &o, vectors);
      if (product->residual.data) add_residual(product, &block, token, column, o.g, vectors);
      for (int i = 0; i < vectors; i++, column += LANES)
        vec_store_first(dtype, ffn_element(out, dtype, column), o.g[i], block.columns - column);
    }
  }
}

// Structs are passed by value, so that the compiler knows that the stores leave them alone.
static void finish(const ffn_product *product, const ffn_cpu_sums *sums) {
  ffn_cpu_sums block = *sums;
  row_sums row = {.alpha = product->alpha, .is_hidden = product->gate.is_hidden};
  for (int slot = 0; slot < ffn_weight_count(product); slot++)
    row.biases[slot] = widened_bias(&product->bias[slot], &block);
  const bool has_plain_gate = !product->activates || (product->gate.plain && product->alpha == 1);
  if (has_plain_gate && block.sums_step == 1 && !product->residual.data)
    WITH_DTYPE(finish_plainly, product->out_dtype, product, block, row);
  else
    WITH_DTYPE(finish_fully, product->out_dtype, product, block, row);
}

// Rows of a few columns would leave most lanes idle, and give an activation too few vectors to overlap.
static bool joins_rows(const ffn_product *product, const ffn_cpu_sums *block) {
  const bool rows_adjoin = block->columns == product->out_stride && !product->groups.order;
  const int64_t most_columns = product->activates && block->sums_step == 1 ? FFN_CPU_SHORT_ROW : LANES / 2;
  return rows_adjoin && block->columns <= most_columns && block->tokens >= LANES && !product->residual.data;
}

// Writes one weight's sums with no gaps between the tokens, times alpha and plus the bias.
static void join_rows(const ffn_product *product, ffn_cpu_sums block, int slot, float *joined) {
  const float *sums = block.sums[slot], *bias = widened_bias(&product->bias[slot], &block), alpha = product->alpha;
  if (block.sums_step == 1) {
    for (int64_t token = 0; token < block.tokens; token++)
      for (int64_t column = 0; column < block.columns; column += LANES) {
        const vec scaled = vec_load_floats(sums + token * block.sums_stride + column) * vec_splat(alpha);
        vec_store_floats(joined + token * block.columns + column, plus_bias(scaled, bias, column));
      }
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
  row.scratch = block.scratch;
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
