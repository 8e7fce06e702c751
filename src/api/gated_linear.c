#include "api/products.h"

static ffn_call *describe(ffn_stepped_call *whole, const ffn_context *context, const ffn_gated_linear_args *given) {
  ffn_call *call = &whole->call;
  ffn_gated_linear_args args;
  ffn_stepped_call_open(whole, context, NULL);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_gated_linear_args, out));
  ffn_begin_product_of(whole, &args.x);
  ffn_set_gate_and_up(call, &whole->product, &args);
  ffn_set_output(call, &whole->product, &args.out, args.x.dtype);
  return call;
}

ffn_status ffn_gated_linear(const ffn_context *context, const ffn_gated_linear_args *args) {
  ffn_stepped_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_gated_linear_workspace(const ffn_context *context, const ffn_gated_linear_args *args, size_t *bytes) {
  ffn_stepped_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
