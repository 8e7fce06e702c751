#include "api/products.h"

static ffn_call *describe(ffn_stepped_call *whole, const ffn_context *context, const ffn_linear_args *given) {
  ffn_call *call = &whole->call;
  ffn_linear_args args;
  ffn_stepped_call_open(whole, context, NULL);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_linear_args, out));
  ffn_check_reserved(call, "args", args.reserved);

  ffn_product *product = ffn_begin_product_of(whole, &args.x);
  ffn_set_weight(call, product, 0, "weight", args.weight, "the columns of x");
  ffn_set_bias(call, product, 0, "bias", args.bias);
  ffn_set_output(call, product, &args.out, FFN_ANY_DTYPE);
  return call;
}

ffn_status ffn_linear(const ffn_context *context, const ffn_linear_args *args) {
  ffn_stepped_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_linear_workspace(const ffn_context *context, const ffn_linear_args *args, size_t *bytes) {
  ffn_stepped_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
