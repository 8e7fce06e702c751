#include <inttypes.h>

#include "api/operands.h"

enum { HIDDEN_ROW_ALIGNMENT = 64 };  // elements: every row starts on a cache line of either device

// Lays out the first product's result, which the call places in its workspace.
static void set_hidden(ffn_call *call, ffn_product *first) {
  if (call->status) return;
  first->out_dtype = first->dtype;
  first->out_stride = ffn_round_up(first->n, HIDDEN_ROW_ALIGNMENT);
  ffn_region region = {0};
  if (!ffn_region_span(&region, first->dtype, first->m, first->out_stride, first->out_stride, 1))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "x: expected a hidden layer of at most 2^52 bytes, got %" PRId64 " rows of %" PRId64, first->m,
                  first->n);
}

static ffn_call *describe(ffn_call *call, const ffn_context *context, const ffn_mlp_args *given) {
  ffn_mlp_args args;
  ffn_call_open(call, context);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_mlp_args, out));

  ffn_product *first = ffn_add_gated_product(call, &(ffn_gated_linear_args){.rounding = args.rounding,
                                                                            .x = args.x,
                                                                            .gate = args.gate,
                                                                            .up = args.up,
                                                                            .gate_bias = args.gate_bias,
                                                                            .up_bias = args.up_bias,
                                                                            .activation = args.activation});
  set_hidden(call, first);

  ffn_product *second = ffn_add_product(call, first->m, first->n, first->dtype);
  second->x = (ffn_operand){NULL, first->out_stride, 1};
  // A back end starts a product only when all work before the previous one has ended, unless that one's weights were
  // declared constant too. So nothing can still be writing `down`.
  second->constant_weights |= first->n > 0;
  ffn_set_weight(call, second, 0, "down", args.down, "the rows of gate");
  ffn_set_bias(call, second, 0, "down_bias", args.down_bias);
  ffn_set_output(call, second, &args.out, args.x.dtype);
  return call;
}

ffn_status ffn_mlp(const ffn_context *context, const ffn_mlp_args *args) {
  ffn_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_mlp_workspace(const ffn_context *context, const ffn_mlp_args *args, size_t *bytes) {
  ffn_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
