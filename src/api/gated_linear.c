#include "api/operands.h"

static ffn_call *describe(ffn_call *call, const ffn_context *context, const ffn_gated_linear_args *given) {
  ffn_gated_linear_args args;
  ffn_call_open(call, context);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_gated_linear_args, out));
  ffn_set_output(call, ffn_add_gated_product(call, &args), &args.out, args.x.dtype);
  return call;
}

ffn_status ffn_gated_linear(const ffn_context *context, const ffn_gated_linear_args *args) {
  ffn_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_gated_linear_workspace(const ffn_context *context, const ffn_gated_linear_args *args, size_t *bytes) {
  ffn_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
