#include "api/experts.h"

static void list_steps(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list) {
  const ffn_experts_call *experts = (const ffn_experts_call *)whole;
  ffn_mixing mixing = experts->mixing;
  ffn_indices *ids = &mixing.choices.ids;
  if (first_token && ids->data) {
    ids->data = (const char *)ids->data + first_token * ids->row_stride * ffn_element_bytes(ids->dtype);
    mixing.weights = ffn_element(mixing.weights, mixing.weights_dtype, first_token * mixing.weights_stride);
  }
  const ffn_input input = ffn_steps_input(list, &whole->product, first_token, tokens);
  ffn_list_experts(experts, &input, mixing, first_token, tokens, list);
}

static ffn_call *describe(ffn_experts_call *experts, const ffn_context *context, const ffn_moe_args *given) {
  ffn_call *call = &experts->whole.call;
  ffn_moe_args args;
  ffn_stepped_call_open(&experts->whole, context, list_steps);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_moe_args, out));
  ffn_begin_product_of(&experts->whole, &args.x, &args.out);

  const int64_t top_k = args.ids.columns;
  const ffn_indices ids = ffn_check_indices(call, "ids", &args.ids);
  ffn_check_shape(call, "ids", &args.ids, args.x.rows, top_k);
  ffn_check_range(call, "ids", " choices for each token", top_k, 0, FFN_MAX_EXPERTS);
  const ffn_operand weights = ffn_check_matrix(call, "weights", &args.weights, true);
  ffn_check_shape(call, "weights", &args.weights, args.ids.rows, top_k);
  if (args.weights.dtype != FFN_FLOAT32) ffn_check_dtype(call, "weights", args.weights.dtype, args.x.dtype);

  ffn_set_expert_layer(experts, &FFN_LAYER_OF(args), top_k, args.out.dtype);
  experts->mixing.choices.ids = ids;
  experts->mixing.weights = weights.data;
  experts->mixing.weights_dtype = args.weights.dtype;
  experts->mixing.weights_stride = weights.row_stride;
  ffn_set_mixed_output(experts, &args.residual, &args.out);
  if (!call->status) ffn_limit_pieces(&experts->whole, ffn_experts_token_bytes(experts));
  return call;
}

ffn_status ffn_moe(const ffn_context *context, const ffn_moe_args *args) {
  ffn_experts_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_moe_workspace(const ffn_context *context, const ffn_moe_args *args, size_t *bytes) {
  ffn_experts_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
