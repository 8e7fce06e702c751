// An MLP is two products, with the hidden layer in the workspace.
#include "api/layer.h"

typedef struct {
  ffn_stepped_call whole;
  ffn_product down;
} mlp_call;

static void list_steps(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list) {
  const ffn_input input = ffn_steps_input(list, &whole->product, first_token, tokens);
  ffn_product *down = ffn_list_layer(list, &whole->product, &((const mlp_call *)whole)->down, &input, tokens);
  ffn_move_to_piece(down, first_token);
}

static ffn_call *describe(mlp_call *mlp, const ffn_context *context, const ffn_mlp_args *given) {
  ffn_call *call = &mlp->whole.call;
  ffn_mlp_args args;
  ffn_stepped_call_open(&mlp->whole, context, list_steps);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_mlp_args, out));
  ffn_check_reserved(call, "args", args.reserved);

  ffn_product *first = ffn_begin_product_of(&mlp->whole, &args.x, &args.out), *down = &mlp->down;
  first->norm = ffn_read_norm(call, args.norm, args.rounding, args.x.dtype, args.x.columns);
  ffn_set_layer(call, first, down, &FFN_LAYER_OF(args), args.out.dtype);
  down->alpha = ffn_read_factor(call, "scale", args.scale, 1);
  ffn_set_residual(call, down, &args.residual, &args.out);
  ffn_set_output(call, down, &args.out, FFN_ANY_DTYPE);
  if (!call->status) ffn_limit_pieces(&mlp->whole, ffn_layer_token_bytes(first, down));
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
