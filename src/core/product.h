// The one matrix operation that back ends implement: out = epilogue(x · Wᵀ). The API layer has validated it.
#pragma once

#include "core/common.h"
#include "core/gate.h"
#include "core/groups.h"

typedef struct {
  const void *data;
  int64_t row_stride, column_stride;
} ffn_operand;

FFN_INLINE ffn_operand ffn_transposed(ffn_operand matrix) {
  const ffn_operand transposed = {matrix.data, matrix.column_stride, matrix.row_stride};
  return transposed;
}

// Added to the sums: GEMM's c; a bias, whose row stride is zero; or in a grouped product, a row for each expert. Absent
// if data is NULL.
typedef struct {
  const void *data;
  int64_t row_stride, column_stride;
  ffn_dtype dtype;
} ffn_addend;

// With value[i] = alpha · x · weight[i]ᵀ + beta · addend[i], out is value[0], or gate(value[0], value[1]) if gated.
typedef struct {
  int64_t m, n, k;  // tokens, outputs and inputs; only k may be zero
  ffn_dtype dtype;  // of x and the weights
  bool gated;
  bool constant_weights;
  bool batch_invariant;   // neither m nor the layout of x may change the order of any sum
  bool inner_x;           // x is the previous product's result, in aligned rows
  ffn_operand x;          // [m, k]
  ffn_operand weight[2];  // [n, k]
  int64_t expert_stride[2];
  ffn_groups groups;

  float alpha, beta;
  ffn_addend addend[2];
  ffn_gate gate;
  ffn_dtype out_dtype;
  void *out;
  int64_t out_stride;

  // The weight of the product that takes `out` as its x, for prefetching. Its n is zero if there is none.
  struct {
    ffn_operand weight;
    int64_t n, expert_stride;
  } next;
} ffn_product;

// How many of its k products a float32 sum may add one after another, before it is added to a total and starts again.
// Terms of one sign make the error of a longer run, or of one that is most of k, exceed the documented bound.
FFN_INLINE int ffn_products_in_a_run(int64_t k) {
  int run = 32;
  while (run < 256 && 6 * run <= k) run *= 2;
  return run;
}

FFN_INLINE int ffn_weight_count(const ffn_product *product) { return product->gated ? 2 : 1; }

FFN_INLINE ffn_operand ffn_expert_weight(const ffn_product *product, int slot, int32_t expert) {
  ffn_operand weight = product->weight[slot];
  if (expert) weight.data = ffn_element(weight.data, product->dtype, expert * product->expert_stride[slot]);
  return weight;
}

// Whether gate and up are the even and odd columns of one [k, 2n] matrix.
FFN_INLINE bool ffn_columns_interleaved(const ffn_product *product) {
  const ffn_operand *gate = &product->weight[0], *up = &product->weight[1];
  return product->gated && gate->column_stride != 1 && gate->row_stride == 2 && up->row_stride == 2 &&
         gate->column_stride == up->column_stride && product->expert_stride[0] == product->expert_stride[1] &&
         (uintptr_t)up->data - (uintptr_t)gate->data == (uintptr_t)ffn_dtype_bytes(product->dtype);
}
