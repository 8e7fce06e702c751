// Turns float32 sums into output, for every product kernel.
//
// The weight rows of a tile come in two halves of equal width. In a paired product they are the same rows of gate and
// of up. Otherwise the second half simply follows the first. So one main loop serves both.
#pragma once

#include "core/product.h"
#include "gpu/device/gate.cuh"
#include "gpu/device/groups.cuh"
#include "gpu/device/overlap.cuh"

// Which weight a half reads, and its first row in a tile whose first output column is `column`.
DEVICE expert_weight weight_of_half(const ffn_product &p, int half, int32_t expert) {
  return {p.weight[p.paired ? half : 0], expert};
}

DEVICE int64_t first_row_of_half(const ffn_product &p, int half, int64_t column, int half_width) {
  return p.paired ? column : column + half * half_width;
}

// value + factor · addend[row, column]
DEVICE float add(float value, float factor, const ffn_addend &addend, int64_t row, int64_t column) {
  if (!addend.data) return value;
  const int64_t index = row * addend.row_stride + column * addend.column_stride;
  return fmaf(load_element(addend.dtype, addend.data, index), factor, value);
}

// The same for four columns, of which `count` exist.
DEVICE four add(four values, float factor, const ffn_addend &addend, int64_t row, int64_t column, int64_t count) {
  if (!addend.data) return values;
  const void *source = ffn_element(addend.data, addend.dtype, row * addend.row_stride + column * addend.column_stride);
  const four extra = load_four(addend.dtype, source, addend.column_stride, count);
  UNROLL
  for (int i = 0; i < 4; i++) values.at[i] = fmaf(extra.at[i], factor, values.at[i]);
  return values;
}

DEVICE four scale(four values, float factor) {
  UNROLL
  for (int i = 0; i < 4; i++) values.at[i] *= factor;
  return values;
}

DEVICE void prefetch_addend(const ffn_addend &addend, int64_t row, int64_t column) {
  if (addend.data)
    prefetch_nearby(ffn_element(addend.data, addend.dtype, row * addend.row_stride + column * addend.column_stride));
}

// Asks for what finish_one will add, which it would otherwise wait for at the very end of the kernel.
DEVICE void prefetch_addends(const ffn_product &p, const row_span &tokens, int token, int64_t column) {
  prefetch_addend(p.bias[0], tokens.expert, column);
  prefetch_addend(p.bias[1], tokens.expert, column);
  prefetch_addend(p.residual, tokens.out_row(token), column);
}

// `up` counts only in a paired product.
DEVICE void finish_one(const ffn_product &p, const row_span &tokens, int token, int64_t column, float sum, float up) {
  const int64_t row = tokens.out_row(token);
  float value = add(p.alpha * sum, 1, p.bias[0], tokens.expert, column);
  if (p.activates)
    value = apply_gate(p.gate, value, p.paired ? add(p.alpha * up, 1, p.bias[1], tokens.expert, column) : 1);
  value = add(value, p.beta, p.residual, row, column);
  store_element(p.out_dtype, p.out, row * p.out_stride + column, value);
}

// Finishes the same four columns of both halves. Whatever lies outside the output is skipped.
DEVICE void finish_halves(const ffn_product &p, const row_span &tokens, int token, int64_t column, int half_width,
                          four first, four second) {
  if (token >= tokens.count) return;
  const int64_t row = tokens.out_row(token);
  ROLLED
  for (int half = 0; half < (p.paired ? 1 : 2) && column < p.n; half++, column += half_width, first = second) {
    const int64_t count = p.n - column;
    four values = add(scale(first, p.alpha), 1, p.bias[0], tokens.expert, column, count);
    if (p.activates) {
      four up = {{1, 1, 1, 1}};
      if (p.paired) up = add(scale(second, p.alpha), 1, p.bias[1], tokens.expert, column, count);
      apply_gate(p.gate, values.at, up.at);
    }
    values = add(values, p.beta, p.residual, row, column, count);
    store_four(p.out_dtype, ffn_element(p.out, p.out_dtype, row * p.out_stride + column), values, count);
  }
}
