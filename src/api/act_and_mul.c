#include <inttypes.h>

#include "api/operands.h"

static ffn_call *describe(ffn_call *call, const ffn_context *context, const ffn_act_and_mul_args *given) {
  ffn_act_and_mul_args args;
  ffn_call_open(call, context);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_act_and_mul_args, out));
  ffn_check_reserved(call, "args", args.reserved);
  const ffn_operand x = ffn_check_matrix(call, "x", &args.x, true);
  if (args.x.columns % 2)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "x: expected an even last dimension, for gate and up, got the odd size %" PRId64, args.x.columns);
  if (args.interleaved != 0 && args.interleaved != 1)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "interleaved: expected 0 or 1, got %d", args.interleaved);

  ffn_gating *gating = &call->gating;
  *gating = (ffn_gating){.m = args.x.rows,
                         .n = args.x.columns / 2,
                         .dtype = args.x.dtype,
                         .interleaved = args.interleaved,
                         .gate = ffn_check_gate(call, &args.activation, args.rounding),
                         .x = x.data,
                         .x_stride = x.row_stride,
                         .out = args.out.data};
  gating->out_stride = ffn_check_output(call, &args.out, gating->m, gating->n, gating->dtype);
  return call;
}

ffn_status ffn_act_and_mul(const ffn_context *context, const ffn_act_and_mul_args *args) {
  ffn_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_act_and_mul_workspace(const ffn_context *context, const ffn_act_and_mul_args *args, size_t *bytes) {
  ffn_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
