// A block has three stages: the choice of experts, the shared expert, and the chosen ones with the sum of them all.
#include "api/experts.h"
#include "api/route.h"

enum { LOGITS_ALIGNMENT = 8 };  // elements

typedef struct {
  ffn_experts_call experts;
  ffn_product router, shared_first, shared_down, shared_gate;
  ffn_routing routing;
  bool has_shared_expert, has_shared_gate;
} block_call;

static void *list_inner_product(ffn_steps *list, const ffn_product *product, const ffn_input *input, int64_t tokens) {
  ffn_product *listed = ffn_steps_multiply(list, product, input, tokens);
  return listed->out = ffn_steps_take(list, tokens * ffn_out_row_bytes(listed));
}

static void list_choices(const block_call *block, const ffn_input *input, int64_t tokens, ffn_steps *list,
                         ffn_mixing *mixing) {
  ffn_routing routing = block->routing;
  routing.m = tokens;
  routing.logits = list_inner_product(list, &block->router, input, tokens);
  routing.weights = ffn_steps_take(list, tokens * routing.top_k * (int64_t)sizeof(float));
  routing.ids = ffn_steps_take(list, tokens * routing.top_k * (int64_t)sizeof(int32_t));
  ffn_steps_route(list, &routing);
  ffn_steps_end_stage(list);

  mixing->choices.ids = (ffn_indices){routing.ids, FFN_INT32, routing.ids_stride};
  mixing->weights = routing.weights;
  mixing->weights_dtype = FFN_FLOAT32;
  mixing->weights_stride = routing.weights_stride;
}

static void list_shared_expert(const block_call *block, const ffn_input *input, int64_t tokens, ffn_steps *list,
                               ffn_mixing *mixing) {
  if (block->has_shared_gate) {
    mixing->shared_logits = list_inner_product(list, &block->shared_gate, input, tokens);
    ffn_steps_end_stage(list);
  }
  ffn_product *down = ffn_list_layer(list, &block->shared_first, &block->shared_down, input, tokens);
  mixing->shared = down->out = ffn_steps_take(list, tokens * ffn_out_row_bytes(down));
  ffn_steps_end_stage(list);
}

static void list_steps(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list) {
  const block_call *block = (const block_call *)whole;
  ffn_input input = ffn_steps_input(list, &whole->product, first_token, tokens);
  input.has_several_readers = true;
  ffn_mixing mixing = block->experts.mixing;
  list_choices(block, &input, tokens, list, &mixing);
  if (block->has_shared_expert) list_shared_expert(block, &input, tokens, list, &mixing);
  ffn_list_experts(&block->experts, &input, mixing, first_token, tokens, list);
}

// As the experts' products are, it is described for one token.
static void begin_product_of_x(const ffn_call *call, ffn_product *product, const ffn_moe_block_args *args) {
  ffn_begin_next_product(call, product, 1, args->x.columns, args->x.dtype);
}

// Its result decides something, so it never takes the liberties of FFN_QUANTIZE_X.
static void set_scoring_product(ffn_call *call, ffn_product *product, const ffn_moe_block_args *args,
                                ffn_projection given, int64_t rows) {
  begin_product_of_x(call, product, args);
  product->may_quantize_x = false;
  given.takes_any_dtype = true;
  ffn_set_projection(call, product, 0, given, "the columns of x");
  ffn_check_range(call, given.name, rows == 1 ? " row" : " rows", product->n, rows, rows);
}

static void set_router(block_call *block, const ffn_moe_block_args *args) {
  ffn_call *call = &block->experts.whole.call;
  const int64_t experts = block->experts.mixing.experts;
  const ffn_dtype dtype = args->logits_dtype ? args->logits_dtype : FFN_FLOAT32;
  const ffn_projection router = {"router", "router_bias", .weight = args->router, .bias = args->router_bias};
  set_scoring_product(call, &block->router, args, router, experts);
  ffn_check_dtype(call, "logits_dtype", dtype, FFN_ANY_DTYPE);
  ffn_set_inner_output(call, &block->router, dtype, LOGITS_ALIGNMENT);

  const ffn_route_args options = {.scoring = args->scoring,
                                  .bias = args->score_bias,
                                  .groups = args->groups,
                                  .top_groups = args->top_groups,
                                  .group_scoring = args->group_scoring,
                                  .renormalize = args->renormalize,
                                  .scale = ffn_read_factor(call, "scale", args->scale, 1)};
  ffn_routing *routing = &block->routing;
  *routing = ffn_read_routing(call, options, "score_bias", experts, args->top_k);
  routing->dtype = dtype;
  routing->logits_stride = block->router.out_stride;
  routing->ids_dtype = FFN_INT32;
  routing->ids_stride = routing->weights_stride = args->top_k;
}

static void set_shared_expert(block_call *block, const ffn_moe_block_args *args) {
  ffn_call *call = &block->experts.whole.call;
  const ffn_product *routed_down = &block->experts.down;
  const ffn_layer layer = {.gate = {"shared_expert_gate", .weight = args->shared_expert_gate},
                           .up = {"shared_expert_up", .weight = args->shared_expert_up},
                           .down = {"shared_expert_down", .weight = args->shared_expert_down},
                           .activation = args->activation,
                           .rounding = args->rounding};
  begin_product_of_x(call, &block->shared_first, args);
  ffn_set_layer(call, &block->shared_first, &block->shared_down, &layer, args->out.dtype);
  ffn_check_range(call, layer.down.name, " rows, like down", block->shared_down.n, routed_down->n, routed_down->n);
  block->shared_down.out_dtype = routed_down->out_dtype;
  block->shared_down.out_stride = routed_down->out_stride;
  if (!args->shared_gate) return;
  set_scoring_product(call, &block->shared_gate, args, (ffn_projection){"shared_gate", .weight = args->shared_gate}, 1);
  ffn_set_inner_output(call, &block->shared_gate, FFN_FLOAT32, 1);
}

static int64_t inner_product_token_bytes(const ffn_product *product) {
  return ffn_steps_copy_bytes(product, NULL) + ffn_out_row_bytes(product);
}

static int64_t token_bytes(const block_call *block) {
  const int64_t choice_bytes = sizeof(float) + sizeof(int32_t);
  int64_t bytes = ffn_experts_token_bytes(&block->experts);
  bytes += inner_product_token_bytes(&block->router) + block->routing.top_k * choice_bytes;
  if (block->has_shared_expert)
    bytes += ffn_layer_token_bytes(&block->shared_first, &block->shared_down) + ffn_out_row_bytes(&block->shared_down);
  return bytes + (block->has_shared_gate ? inner_product_token_bytes(&block->shared_gate) : 0);
}

static ffn_call *describe(block_call *block, const ffn_context *context, const ffn_moe_block_args *given) {
  ffn_stepped_call *whole = &block->experts.whole;
  ffn_call *call = &whole->call;
  ffn_moe_block_args args;
  ffn_stepped_call_open(whole, context, list_steps);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_moe_block_args, out));

  ffn_product *first = ffn_begin_product_of(whole, &args.x, &args.out);
  first->norm = ffn_read_norm(call, args.norm, args.rounding, args.x.dtype, args.x.columns);
  ffn_check_range(call, "top_k", "", args.top_k, 1, FFN_MAX_EXPERTS);
  ffn_set_expert_layer(&block->experts, &FFN_LAYER_OF(args), args.top_k, args.out.dtype);
  set_router(block, &args);

  block->has_shared_gate = args.shared_gate;
  block->has_shared_expert = args.shared_expert_gate || args.shared_expert_up || args.shared_expert_down;
  if (block->has_shared_expert)
    set_shared_expert(block, &args);
  else if (block->has_shared_gate)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "shared_gate: expected none, since there is no shared expert");

  ffn_set_mixed_output(&block->experts, &args.residual, &args.out);
  if (!call->status) ffn_limit_pieces(whole, token_bytes(block));
  return call;
}

ffn_status ffn_moe_block(const ffn_context *context, const ffn_moe_block_args *args) {
  block_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_moe_block_workspace(const ffn_context *context, const ffn_moe_block_args *args, size_t *bytes) {
  block_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
