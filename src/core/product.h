// The one matrix operation that back ends implement: out = epilogue(norm(x) · Wᵀ). The API layer has validated it.
#pragma once

#include "core/e4m3_rows.h"
#include "core/gate.h"
#include "core/groups.h"
#include "core/norm.h"
#include "core/weight.h"

// The epilogue, in order:
//   value[i] = alpha · x · weight[i]ᵀ + bias[i]   for one weight or, if `paired`, two
//   value = gate(value[0], value[1])              if it `activates`; with one weight, value[1] is 1
//   out = value + beta · residual
typedef struct {
  int64_t m, n, k;  // tokens, outputs and inputs; only k may be zero
  ffn_dtype x_dtype;
  bool paired;  // then it activates too
  bool activates;
  bool constant_weights;   // they may be read before earlier work has ended
  bool has_model_weights;  // the caller declared them constant, so they are not wanted again soon
  bool
      may_be_unaligned;  // the caller said so of the weights, since the size of a workspace may not depend on a pointer
  bool may_quantize_x;
  bool batch_invariant;  // neither m nor the layout of x may change the order of any sum
  ffn_operand x;         // [m, k]
  ffn_weight_view weight[2];
  ffn_groups groups;

  float alpha, beta;
  ffn_addend bias[2];   // a row for each expert
  ffn_addend residual;  // a row for each of out's
  ffn_gate gate;
  ffn_dtype out_dtype;
  void *out;
  int64_t out_stride;

  // Where present, these take the place of x and of out. The second needs the first.
  ffn_e4m3_rows narrow_x, narrow_out;

  // The weight of the product that takes `out` as its x, for prefetching. Its n is zero if there is none.
  struct {
    ffn_weight_view weight;
    int64_t n;
  } next;

  ffn_norm_view norm;
  // Room in the workspace, for a back end with applies_norm.
  struct {
    void *rows;  // tidy
    uint64_t *mailboxes;
    bool is_wanted;  // by later products
  } normalized;
} ffn_product;

// How many of its k products a float32 sum may add one after another, before it is added to a total and starts again.
// Terms of one sign make the error of a longer run, or of one that is most of k, exceed the documented bound.
FFN_INLINE int ffn_products_in_a_run(int64_t k) {
  int run = 32;
  while (run < 256 && 6 * run <= k) run *= 2;
  return run;
}

FFN_INLINE int ffn_weight_count(const ffn_product *product) { return product->paired ? 2 : 1; }
FFN_INLINE const ffn_weight_view *ffn_last_weight(const ffn_product *product) {
  return &product->weight[product->paired];
}

FFN_INLINE bool ffn_has_quantized_weight(const ffn_product *p) {
  return !ffn_native_dtype(p->weight[0].format) || !ffn_native_dtype(ffn_last_weight(p)->format);
}

// Of one expert's, without scales.
FFN_INLINE int64_t ffn_weight_bytes(const ffn_product *p) {
  return ffn_weight_count(p) * p->n * ffn_format_bytes(p->weight[0].format, p->k);
}

// The native type that x and the weights all have, or 0. Tensor cores and AMX need one.
FFN_INLINE ffn_dtype ffn_common_dtype(const ffn_product *p) {
  const bool alike =
      ffn_native_dtype(p->weight[0].format) == p->x_dtype && ffn_native_dtype(ffn_last_weight(p)->format) == p->x_dtype;
  return alike ? p->x_dtype : 0;
}

FFN_INLINE bool ffn_has_addend(const ffn_product *p) { return p->bias[0].data || p->bias[1].data || p->residual.data; }

// As in most layers of most models, a sum meets no more than SwiGLU or a residual, and out has the 16 bits of x.
FFN_INLINE bool ffn_has_plain_epilogue(const ffn_product *p) {
  if (p->x_dtype == FFN_FLOAT32 || p->out_dtype != p->x_dtype) return false;
  if (p->alpha != 1 || p->bias[0].data || p->bias[1].data) return false;
  if (p->paired) return p->gate.plain && p->gate.function == FFN_FUNCTION_SILU && !p->residual.data;
  return !p->activates && (!p->residual.data || (p->residual.dtype == p->x_dtype && p->residual.column_stride == 1));
}

// Whether gate and up are the even and odd columns of one native [k, 2n] matrix.
FFN_INLINE bool ffn_columns_interleaved(const ffn_product *product) {
  const ffn_weight_view *gate = &product->weight[0], *up = &product->weight[1];
  if (!product->paired || gate->column_stride == 1 || gate->row_stride != 2 || up->row_stride != 2) return false;
  const ffn_dtype dtype = ffn_native_dtype(gate->format);
  return dtype && gate->format.code == up->format.code && gate->column_stride == up->column_stride &&
         gate->expert_stride == up->expert_stride &&
         (uintptr_t)up->data - (uintptr_t)gate->data == (uintptr_t)ffn_dtype_bytes(dtype);
}
