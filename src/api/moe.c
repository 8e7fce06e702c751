// An expert layer is a sort of the slots by expert, two grouped products with a row for each slot, and a weighted sum.
#include "api/products.h"

enum { ROW_ALIGNMENT = 8 };  // elements

typedef struct {
  ffn_stepped_call whole;
  ffn_product down;
  ffn_mixing mixing;
} moe_call;

static ffn_mixing mixing_of_piece(ffn_mixing mixing, int64_t first_token, int64_t tokens) {
  mixing.m = tokens;
  if (first_token == 0) return mixing;
  ffn_indices *ids = &mixing.choices.ids;
  ids->data = (const char *)ids->data + first_token * ids->row_stride * ffn_element_bytes(ids->dtype);
  mixing.weights = ffn_element(mixing.weights, mixing.weights_dtype, first_token * mixing.weights_stride);
  mixing.out = ffn_element(mixing.out, mixing.dtype, first_token * mixing.out_stride);
  return mixing;
}

static void list_steps(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list) {
  const moe_call *layer = (const moe_call *)whole;
  ffn_mixing mixing = mixing_of_piece(layer->mixing, first_token, tokens);
  const int64_t slots = tokens * mixing.choices.top_k;
  ffn_product grouped = whole->product;
  grouped.groups = ffn_steps_group(list, mixing.choices, tokens, mixing.experts);

  ffn_product *gate_and_up = ffn_steps_multiply(list, &grouped, first_token, slots);
  gate_and_up->out = ffn_steps_take(list, slots * ffn_out_row_bytes(gate_and_up));

  ffn_product *down = ffn_steps_multiply_result(list, &layer->down);
  mixing.rows = down->out = ffn_steps_take(list, slots * ffn_out_row_bytes(down));
  ffn_steps_mix(list, &mixing);
}

static ffn_call *describe(moe_call *layer, const ffn_context *context, const ffn_moe_args *given) {
  ffn_call *call = &layer->whole.call;
  ffn_moe_args args;
  ffn_stepped_call_open(&layer->whole, context, list_steps);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_moe_args, out));

  const int64_t top_k = args.ids.columns;
  ffn_product *gate_and_up = ffn_begin_product_of(&layer->whole, &args.x), *down = &layer->down;
  gate_and_up->m = top_k;  // one token's slots, which is the least that a piece has
  ffn_set_experts(call, gate_and_up, "gate", args.gate);
  ffn_set_gate_and_up(call, gate_and_up, &FFN_GATE_AND_UP_OF(args));
  const ffn_indices ids = ffn_check_indices(call, "ids", &args.ids);
  ffn_check_shape(call, "ids", &args.ids, args.x.rows, top_k);
  ffn_check_range(call, "ids", " choices for each token", top_k, 0, FFN_MAX_EXPERTS);
  ffn_set_inner_output(call, gate_and_up, ROW_ALIGNMENT);
  ffn_set_down(call, gate_and_up, down, args.down, args.down_bias);
  ffn_set_inner_output(call, down, ROW_ALIGNMENT);

  const ffn_operand weights = ffn_check_matrix(call, "weights", &args.weights, true);
  ffn_check_shape(call, "weights", &args.weights, args.ids.rows, top_k);
  if (args.weights.dtype != FFN_FLOAT32) ffn_check_dtype(call, "weights", args.weights.dtype, args.x.dtype);
  layer->mixing = (ffn_mixing){.n = down->n,
                               .choices = {ids, (int32_t)top_k},
                               .experts = gate_and_up->groups.experts,
                               .dtype = args.x.dtype,
                               .weights_dtype = args.weights.dtype,
                               .weights = weights.data,
                               .weights_stride = weights.row_stride,
                               .rows_stride = down->out_stride,
                               .out = args.out.data};
  layer->mixing.out_stride = ffn_check_output(call, "out", &args.out, args.x.rows, down->n, args.x.dtype);
  if (call->status) return call;

  const int64_t slot_bytes = ffn_out_row_bytes(gate_and_up) + ffn_out_row_bytes(down) + (int64_t)sizeof(int32_t);
  gate_and_up->groups.rows_per_x = (int32_t)ffn_max(top_k, 1);
  ffn_limit_pieces(&layer->whole, down, gate_and_up->groups.rows_per_x * slot_bytes);
  return call;
}

ffn_status ffn_moe(const ffn_context *context, const ffn_moe_args *args) {
  moe_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_moe_workspace(const ffn_context *context, const ffn_moe_args *args, size_t *bytes) {
  moe_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
