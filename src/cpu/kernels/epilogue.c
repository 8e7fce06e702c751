// Turns a block of float32 sums into output. Tails go through the same arithmetic as the body.
#include "cpu/kernels.h"
#include "cpu/kernels/gate.h"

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

FFN_INLINE void finish(ffn_dtype out_dtype, const ffn_product *product, const ffn_cpu_sums *block) {
  for (int64_t token = 0; token < block->tokens; token++) {
    const int64_t first = (block->first_token + token) * product->out_stride + block->first_column;
    for (int64_t column = 0; column < block->columns; column += LANES) {
      vec value = value_at(product, block, 0, token, column);
      if (product->gated)
        value = vec_gate(out_dtype, &product->gate, value, value_at(product, block, 1, token, column));
      vec_store_first(out_dtype, ffn_element(product->out, out_dtype, first + column), value, block->columns - column);
    }
  }
}

void SIMD(ffn_cpu_epilogue)(const ffn_product *product, const ffn_cpu_sums *block) {
  // Local copies, which the compiler knows that the stores leave alone.
  const ffn_product product_copy = *product;
  const ffn_cpu_sums block_copy = *block;
  WITH_DTYPE(finish, product->out_dtype, &product_copy, &block_copy);
}
