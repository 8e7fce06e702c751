// Turns a block of float32 sums into output. Tails go through the same arithmetic as the body.
#include "cpu/kernels.h"
#include "cpu/kernels/gate.h"

enum { NO_GATE = -1 };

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

FFN_INLINE bool is_plain_but_for_biases(const ffn_product *product, const ffn_cpu_sums *block) {
  const bool has_plain_gate = !product->activates || (product->gate.plain && product->alpha == 1);
  return block->sums_step == 1 && !product->residual.data && has_plain_gate;
}

// Adds them to the sums and takes them out of the product, so that each is widened once for all tokens.
FFN_INLINE void fold_biases(ffn_product *product, const ffn_cpu_sums *block) {
  for (int slot = 0; slot < ffn_weight_count(product); slot++) {
    ffn_addend *bias = &product->bias[slot];
    if (!bias->data) continue;
    for (int64_t column = 0; column < block->columns; column += LANES) {
      const vec addend = addend_at(bias, block->expert, block->first_column + column, block->columns - column);
      for (int64_t token = 0; token < block->tokens; token++) {
        float *sums = block->sums[slot] + token * block->sums_stride + column;
        vec_store_floats(sums, vec_load_floats(sums) * vec_splat(product->alpha) + addend);
      }
    }
    bias->data = NULL;
    product->alpha = 1;  // which a pair has anyway
  }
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

// `up` is NULL for an activation alone.
FFN_INLINE vec plain_result(int function, const float *sums, const float *up, float alpha, int64_t column) {
  const vec sum = vec_load_floats(sums + column);
  if (function == NO_GATE) return sum * vec_splat(alpha);
  return vec_activate(function, sum) * (up ? vec_load_floats(up + column) : vec_splat(1));
}

// The usual case, with no addend and no special gate.
FFN_INLINE void finish_plainly(ffn_dtype dtype, int function, const ffn_product *product, const ffn_cpu_sums *block) {
  for (int64_t token = 0; token < block->tokens; token++) {
    prefetch_later_row(dtype, product, block, token);
    const float *sums = block->sums[0] + token * block->sums_stride;
    const float *up = product->paired ? block->sums[1] + token * block->sums_stride : NULL;
    char *out = out_row(product, block, token);
    int64_t column = 0;
    for (; column + LANES <= block->columns; column += LANES)
      vec_store(dtype, ffn_element(out, dtype, column), plain_result(function, sums, up, product->alpha, column));
    if (column < block->columns)
      vec_store_masked(dtype, ffn_element(out, dtype, column), plain_result(function, sums, up, product->alpha, column),
                       block->columns - column);
  }
}

FFN_INLINE void finish(ffn_dtype dtype, const ffn_product *product, const ffn_cpu_sums *block) {
  if (is_plain_but_for_biases(product, block)) {
    UNROLL
    for (int function = NO_GATE; function < FFN_FUNCTION_COUNT; function++)
      if (function == (product->activates ? (int)product->gate.function : NO_GATE))
        finish_plainly(dtype, function, product, block);
    return;
  }
  for (int64_t token = 0; token < block->tokens; token++) {
    prefetch_later_row(dtype, product, block, token);
    char *out = out_row(product, block, token);
    for (int64_t column = 0; column < block->columns; column += LANES)
      vec_store_first(dtype, ffn_element(out, dtype, column), result_at(product, block, token, column),
                      block->columns - column);
  }
}

void SIMD(ffn_cpu_epilogue)(const ffn_product *product, const ffn_cpu_sums *block) {
  // Local copies, which the compiler knows that the stores leave alone.
  ffn_product product_copy = *product;
  const ffn_cpu_sums block_copy = *block;
  if (is_plain_but_for_biases(product, block)) fold_biases(&product_copy, &block_copy);
  WITH_DTYPE(finish, product->out_dtype, &product_copy, &block_copy);
}
