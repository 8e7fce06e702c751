#include "api/projection.h"

static ffn_call *describe(ffn_projection_call *projection, const ffn_context *context, const ffn_linear_args *given) {
  ffn_call *call = &projection->whole.call;
  ffn_linear_args args;
  ffn_stepped_call_open(&projection->whole, context, NULL);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_linear_args, out));
  ffn_check_reserved(call, "args", args.reserved);
  ffn_check_reserved(call, "args", args.reserved_too);

  const ffn_projection_args common = {&args.x, &args.ids, &args.residual, &args.out, args.norm, args.rounding};
  ffn_product *product = ffn_begin_projection(projection, &common, "weight", args.weight);
  ffn_set_projection(call, product, 0, (ffn_projection){"weight", "bias", .weight = args.weight, .bias = args.bias},
                     "the columns of x");
  product->activates = args.activation;
  if (args.activation) product->gate = ffn_check_activation(call, args.activation, args.rounding, args.x.dtype);
  ffn_end_projection(projection, &common, FFN_ANY_DTYPE);
  return call;
}

ffn_status ffn_linear(const ffn_context *context, const ffn_linear_args *args) {
  ffn_projection_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_linear_workspace(const ffn_context *context, const ffn_linear_args *args, size_t *bytes) {
  ffn_projection_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
