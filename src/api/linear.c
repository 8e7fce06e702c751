#include "api/products.h"

static ffn_call *describe(ffn_stepped_call *whole, const ffn_context *context, const ffn_linear_args *given) {
  ffn_call *call = &whole->call;
  ffn_linear_args args;
  ffn_stepped_call_open(whole, context, NULL);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_linear_args, out));
  ffn_check_reserved(call, "args", args.reserved);
  ffn_check_reserved(call, "args", args.reserved_too);

  ffn_product *product = ffn_begin_product_of(whole, &args.x, NULL);
  product->norm = ffn_read_norm(call, args.norm, args.rounding, args.x.dtype, args.x.columns);
  ffn_set_projection(call, product, 0, (ffn_projection){"weight", "bias", .weight = args.weight, .bias = args.bias},
                     "the columns of x");
  product->activates = args.activation;
  if (args.activation) product->gate = ffn_check_activation(call, args.activation, args.rounding, args.x.dtype);
  ffn_set_residual(call, product, &args.residual, &args.out);
  ffn_set_output(call, product, &args.out, FFN_ANY_DTYPE);
  if (args.norm && !call->status) ffn_limit_pieces(whole, ffn_steps_copy_bytes(product, NULL));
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
