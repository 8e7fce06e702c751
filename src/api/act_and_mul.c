#include <inttypes.h>

#include "api/formulas.h"

typedef struct {
  ffn_call call;
  ffn_gating gating;
} gating_call;

static void run(ffn_call *call, char *workspace) {
  (void)workspace;
  call->status = call->backend->gating(&call->context, &((gating_call *)call)->gating);
}

static ffn_call *describe(gating_call *whole, const ffn_context *context, const ffn_act_and_mul_args *given) {
  ffn_call *call = &whole->call;
  ffn_act_and_mul_args args;
  ffn_call_open(call, context, NULL, run);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_act_and_mul_args, out));
  ffn_check_reserved(call, "args", args.reserved);
  const ffn_operand x = ffn_check_matrix(call, "x", &args.x, true);
  if (args.x.columns % 2)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "x: expected an even last dimension, for gate and up, got the odd size %" PRId64, args.x.columns);
  ffn_check_flag(call, "interleaved", args.interleaved);

  ffn_gating *gating = &whole->gating;
  *gating = (ffn_gating){.m = args.x.rows,
                         .n = args.x.columns / 2,
                         .dtype = args.x.dtype,
                         .interleaved = args.interleaved,
                         .gate = ffn_check_gate(call, &args.activation, args.rounding, args.x.dtype),
                         .x = x.data,
                         .x_stride = x.row_stride,
                         .out = args.out.data};
  gating->out_stride = ffn_check_output(call, "out", &args.out, gating->m, gating->n, gating->dtype);
  return call;
}

ffn_status ffn_act_and_mul(const ffn_context *context, const ffn_act_and_mul_args *args) {
  gating_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_act_and_mul_workspace(const ffn_context *context, const ffn_act_and_mul_args *args, size_t *bytes) {
  gating_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
