// Turns a block of float32 sums into output. Tails go through the same arithmetic as the body.
#include "cpu/kernels.h"
#include "cpu/kernels/gate.h"

enum { NO_GATE = -1, VECTORS = 2, ROUND = VECTORS * LANES };

FFN_INLINE vec value_at(const ffn_product *product, const ffn_cpu_sums *block, int slot, int64_t token,
                        int64_t column) {
  const int64_t count = block->columns - column;
  const float *sums = block->sums[slot] + token * block->sums_stride + column * block->sums_step;
  const vec scaled = vec_gather(FFN_FLOAT32, sums, block->sums_step, count) * vec_splat(product->alpha);
  const ffn_addend *addend = &product->addend[slot];
  if (!addend->data) return scaled;
  const int64_t index =
      (block->first_token + token) * addend->row_stride + (block->first_column + column) * addend->column_stride;
  const vec extra = WITH_DTYPE(vec_gather, addend->dtype, ffn_element(addend->data, addend->dtype, index),
                               addend->column_stride, count);
  return vec_fma(extra, vec_splat(product->beta), scaled);
}

// The usual case, with no addend and no special gate.
FFN_INLINE void finish_plainly(ffn_dtype dtype, int function, const float *sums, const float *up, float alpha,
                               int64_t count, char *out) {
  for (int64_t column = 0; column < count; column += ROUND) {
    UNROLL
    for (int64_t at = column; at < column + ROUND; at += LANES) {
      const vec sum = vec_load_floats(sums + at);
      vec_store(dtype, ffn_element(out, dtype, at),
                function == NO_GATE ? sum * vec_splat(alpha) : vec_activate(function, sum) * vec_load_floats(up + at));
    }
  }
}

FFN_INLINE char *out_row(const ffn_product *product, const ffn_cpu_sums *block, int64_t token) {
  const int64_t position = block->first_token + token,
                row = product->groups.order ? product->groups.order[position] : position;
  return ffn_element(product->out, product->out_dtype, row * product->out_stride + block->first_column);
}

FFN_INLINE void finish(ffn_dtype dtype, const ffn_product *product, const ffn_cpu_sums *block) {
  enum { AHEAD = 4 };  // rows; they are too short and far apart for the processor to prefetch by itself
  const bool plain = block->sums_step == 1 && !product->addend[0].data && !product->addend[1].data &&
                     (!product->gated || product->gate.plain);
  const int64_t whole = plain ? block->columns / ROUND * ROUND : 0;
  for (int64_t token = 0; token < block->tokens; token++) {
    char *out = out_row(product, block, token);
    for (int64_t line = 0; token + AHEAD < block->tokens && line < block->columns * ffn_dtype_bytes(dtype);
         line += CACHE_LINE)
      prefetch_to_l2(out_row(product, block, token + AHEAD) + line);
    UNROLL
    for (int function = NO_GATE; function <= FFN_RELU; function++)
      if (function == (product->gated ? product->gate.function : NO_GATE))
        finish_plainly(dtype, function, block->sums[0] + token * block->sums_stride,
                       block->sums[1] + token * block->sums_stride, product->alpha, whole, out);
    for (int64_t column = whole; column < block->columns; column += LANES) {
      vec value = value_at(product, block, 0, token, column);
      if (product->gated) value = vec_gate(dtype, &product->gate, value, value_at(product, block, 1, token, column));
      vec_store_first(dtype, ffn_element(out, dtype, column), value, block->columns - column);
    }
  }
}

void SIMD(ffn_cpu_epilogue)(const ffn_product *product, const ffn_cpu_sums *block) {
  // Local copies, which the compiler knows that the stores leave alone.
  const ffn_product product_copy = *product;
  const ffn_cpu_sums block_copy = *block;
  WITH_DTYPE(finish, product->out_dtype, &product_copy, &block_copy);
}
