// An MLP is two products, with the hidden layer in the workspace.
#include "api/products.h"

enum { HIDDEN_ROW_ALIGNMENT = 64 };  // elements: every row starts on a cache line of either device

typedef struct {
  ffn_stepped_call whole;
  ffn_product down;
} mlp_call;

static void list_steps(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list) {
  ffn_product *gate_and_up = ffn_steps_multiply(list, &whole->product, first_token, tokens);
  gate_and_up->out = ffn_steps_take(list, tokens * ffn_out_row_bytes(gate_and_up));
  ffn_product *down = ffn_steps_multiply_result(list, &((const mlp_call *)whole)->down);
  if (first_token) down->out = (char *)down->out + first_token * ffn_out_row_bytes(down);
}

static ffn_call *describe(mlp_call *mlp, const ffn_context *context, const ffn_mlp_args *given) {
  ffn_call *call = &mlp->whole.call;
  ffn_mlp_args args;
  ffn_stepped_call_open(&mlp->whole, context, list_steps);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_mlp_args, out));

  ffn_product *gate_and_up = ffn_begin_product_of(&mlp->whole, &args.x);
  ffn_set_gate_and_up(call, gate_and_up, &FFN_GATE_AND_UP_OF(args));
  ffn_set_inner_output(call, gate_and_up, HIDDEN_ROW_ALIGNMENT);
  ffn_set_down(call, gate_and_up, &mlp->down, args.down, args.down_bias);
  ffn_set_output(call, &mlp->down, &args.out, args.x.dtype);
  if (!call->status) ffn_limit_pieces(&mlp->whole, &mlp->down, ffn_out_row_bytes(gate_and_up));
  return call;
}

ffn_status ffn_mlp(const ffn_context *context, const ffn_mlp_args *args) {
  mlp_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_mlp_workspace(const ffn_context *context, const ffn_mlp_args *args, size_t *bytes) {
  mlp_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
