#include "api/layer.h"
#include "api/projection.h"

static ffn_call *describe(ffn_projection_call *projection, const ffn_context *context,
                          const ffn_gated_linear_args *given) {
  ffn_call *call = &projection->whole.call;
  ffn_gated_linear_args args;
  ffn_stepped_call_open(&projection->whole, context, NULL);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_gated_linear_args, out));

  const ffn_projection_args common = {&args.x, &args.ids, &args.residual, &args.out, args.norm, args.rounding};
  ffn_product *product = ffn_begin_projection(projection, &common, "gate", args.gate);
  ffn_set_gate_and_up(call, product, &(ffn_layer){FFN_GATE_AND_UP_OF(args)});
  ffn_end_projection(projection, &common, args.x.dtype);
  return call;
}

ffn_status ffn_gated_linear(const ffn_context *context, const ffn_gated_linear_args *args) {
  ffn_projection_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_gated_linear_workspace(const ffn_context *context, const ffn_gated_linear_args *args, size_t *bytes) {
  ffn_projection_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
