#include "api/products.h"

static void set_c(ffn_call *call, ffn_product *product, const ffn_matrix *c, const ffn_matrix *out) {
  // Each element of c is read just before the same element of out is written, so the two may be one.
  const ffn_operand operand = ffn_check_matrix(call, "c", c, !ffn_same_matrix(c, out));
  ffn_check_shape(call, "c", c, product->m, product->n);
  product->residual = (ffn_addend){operand.data, operand.row_stride, 1, c->dtype};
}

// As a weight, which is [n, k].
static ffn_weight_view read_b(ffn_call *call, const ffn_matrix *b, bool is_n_by_k, bool is_read) {
  ffn_weight weight = ffn_dense_weight(b->data, b->dtype, b->rows, b->columns);
  weight.row_stride = b->row_stride;
  ffn_check_reserved(call, "b", b->reserved);
  ffn_weight_view view = ffn_check_native_weight(call, "b", &weight, 0, is_read);
  if (is_n_by_k) return view;
  const int64_t row_stride = view.row_stride;
  view.row_stride = view.column_stride;
  view.column_stride = row_stride;
  return view;
}

static ffn_call *describe(ffn_stepped_call *whole, const ffn_context *context, const ffn_gemm_args *given) {
  ffn_call *call = &whole->call;
  ffn_gemm_args args;
  ffn_stepped_call_open(whole, context, NULL);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_gemm_args, out));
  if (args.transpose & ~(uint32_t)(FFN_TRANSPOSE_A | FFN_TRANSPOSE_B))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "transpose: expected FFN_TRANSPOSE_A and FFN_TRANSPOSE_B flags, got %#x",
                  args.transpose);
  if (ffn_is_unset(args.alpha) && args.beta == 0) call->unset_factor = "alpha";

  const bool flip_a = args.transpose & FFN_TRANSPOSE_A, flip_b = args.transpose & FFN_TRANSPOSE_B;
  const int64_t m = flip_a ? args.a.columns : args.a.rows, k = flip_a ? args.a.rows : args.a.columns;
  const int64_t n = flip_b ? args.b.rows : args.b.columns;
  const bool multiplies = args.alpha != 0 && k != 0;
  const ffn_operand a = ffn_check_matrix(call, "a", &args.a, multiplies);
  const ffn_weight_view b = read_b(call, &args.b, flip_b, multiplies);
  ffn_check_dtype(call, "b", args.b.dtype, args.a.dtype);
  ffn_check_shape(call, "b", &args.b, flip_b ? n : k, flip_b ? k : n);

  ffn_product *product = ffn_begin_product(whole, m, multiplies ? k : 0, args.a.dtype);
  product->n = n;
  product->x = flip_a ? ffn_transposed(a) : a;
  product->weight[0] = b;
  product->alpha = multiplies ? args.alpha : 0;
  product->beta = args.beta;
  if (args.beta != 0) set_c(call, product, &args.c, &args.out);
  ffn_set_output(call, product, &args.out, FFN_ANY_DTYPE);
  return call;
}

ffn_status ffn_gemm(const ffn_context *context, const ffn_gemm_args *args) {
  ffn_stepped_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_gemm_workspace(const ffn_context *context, const ffn_gemm_args *args, size_t *bytes) {
  ffn_stepped_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
