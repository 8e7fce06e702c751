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

static void set_merged_input(ffn_call *call, ffn_gating *gating, const ffn_matrix *x) {
  if (x->columns % 2)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "x: expected an even last dimension, for gate and up, got the odd size %" PRId64, x->columns);
  gating->n = x->columns / 2;
  gating->up = call->status || !x->data ? NULL : ffn_element(x->data, x->dtype, gating->n);
  gating->up_stride = gating->x_stride;
}

static void set_separate_up(ffn_call *call, ffn_gating *gating, const ffn_matrix *x, const ffn_matrix *up) {
  const ffn_operand operand = ffn_check_matrix(call, "up", up, true);
  ffn_check_dtype(call, "up", up->dtype, x->dtype);
  ffn_check_shape(call, "up", up, x->rows, x->columns);
  if (gating->interleaved) ffn_call_fail(call, FFN_INVALID_ARGUMENT, "up: expected none, since x is interleaved");
  gating->n = x->columns;
  gating->up = operand.data;
  gating->up_stride = operand.row_stride;
}

static ffn_call *describe(gating_call *whole, const ffn_context *context, const ffn_act_and_mul_args *given) {
  ffn_call *call = &whole->call;
  ffn_act_and_mul_args args;
  ffn_call_open(call, context, NULL, run);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_act_and_mul_args, out));
  ffn_check_reserved(call, "args", args.reserved);
  const ffn_operand x = ffn_check_matrix(call, "x", &args.x, true);
  ffn_check_flag(call, "interleaved", args.interleaved);

  ffn_gating *gating = &whole->gating;
  *gating = (ffn_gating){.m = args.x.rows,
                         .dtype = args.x.dtype,
                         .interleaved = args.interleaved,
                         .gate = ffn_check_gate(call, &args.activation, args.rounding, args.x.dtype),
                         .x = x.data,
                         .x_stride = x.row_stride,
                         .out = args.out.data};
  if (ffn_is_given(&args.up))
    set_separate_up(call, gating, &args.x, &args.up);
  else
    set_merged_input(call, gating, &args.x);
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
