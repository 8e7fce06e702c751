// Turns float32 sums into output, for every product kernel.
//
// The weight rows of a tile come in two halves of equal width. In a gated product they are the same rows of gate and
// of up. Otherwise the second half simply follows the first. So one main loop serves both.
#pragma once

#include "core/product.h"
#include "gpu/gate.cuh"
#include "gpu/groups.cuh"

// Which weight a half reads, and its first row in a tile whose first output column is `column`.
DEVICE ffn_operand weight_of_half(const ffn_product &p, int half, int32_t expert) {
  return ffn_expert_weight(&p, p.gated ? half : 0, expert);
}

DEVICE int64_t first_row_of_half(const ffn_product &p, int half, int64_t column, int half_width) {
  return p.gated ? column : column + half * half_width;
}

DEVICE int64_t addend_row(const ffn_product &p, const row_span &tokens, int token) {
  return p.groups.experts ? tokens.expert : tokens.first + token;
}

DEVICE float scale_and_add(const ffn_product &p, int slot, int64_t row, int64_t column, float sum) {
  const ffn_addend &addend = p.addend[slot];
  if (!addend.data) return p.alpha * sum;
  const int64_t index = row * addend.row_stride + column * addend.column_stride;
  return fmaf(load_element(addend.dtype, addend.data, index), p.beta, p.alpha * sum);
}

// `up` counts only in a gated product.
DEVICE void finish_one(const ffn_product &p, const row_span &tokens, int token, int64_t column, float sum, float up) {
  const int64_t row = addend_row(p, tokens, token);
  float value = scale_and_add(p, 0, row, column, sum);
  if (p.gated) value = apply_gate(p.dtype, p.gate, value, scale_and_add(p, 1, row, column, up));
  store_element(p.out_dtype, p.out, tokens.out_row(token) * p.out_stride + column, value);
}

DEVICE four scale_and_add(const ffn_product &p, int slot, int64_t row, int64_t column, four sums) {
  const ffn_addend &addend = p.addend[slot];
  UNROLL
  for (int i = 0; i < 4; i++) sums.at[i] *= p.alpha;
  if (!addend.data) return sums;
  const void *source = ffn_element(addend.data, addend.dtype, row * addend.row_stride + column * addend.column_stride);
  const four extra = load_four(addend.dtype, source, addend.column_stride, p.n - column);
  UNROLL
  for (int i = 0; i < 4; i++) sums.at[i] = fmaf(extra.at[i], p.beta, sums.at[i]);
  return sums;
}

// Finishes the same four columns of both halves. Whatever lies outside the output is skipped.
DEVICE void finish_halves(const ffn_product &p, const row_span &tokens, int token, int64_t column, int half_width,
                          four first, four second) {
  if (token >= tokens.count) return;
  const int64_t row = addend_row(p, tokens, token), out_row = tokens.out_row(token);
  ROLLED
  for (int half = 0; half < (p.gated ? 1 : 2) && column < p.n; half++, column += half_width, first = second) {
    four values = scale_and_add(p, 0, row, column, first);
    if (p.gated) {
      const four up = scale_and_add(p, 1, row, column, second);
      UNROLL
      for (int i = 0; i < 4; i++) values.at[i] = apply_gate(p.dtype, p.gate, values.at[i], up.at[i]);
    }
    store_four(p.out_dtype, ffn_element(p.out, p.out_dtype, out_row * p.out_stride + column), values, p.n - column);
  }
}
