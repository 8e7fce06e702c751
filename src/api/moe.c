// An expert layer is a sort of the slots by expert, two grouped products with a row for each slot, and a weighted sum.
#include "api/products.h"

enum {
  ROW_ALIGNMENT = 8,        // elements
  PIECE_BYTES = 768 << 20,  // of workspace for the tokens taken at once; the rest of 1 GiB is the products' own
};

// The products and the mixing describe the largest piece.
typedef struct {
  ffn_call call;
  int64_t tokens;
  ffn_product first, second;
  ffn_mixing mixing;
} moe_call;

static int64_t index_bytes(const moe_call *layer) {
  const int64_t indices = layer->first.m + layer->mixing.experts + 1;
  return ffn_round_up(indices * (int64_t)sizeof(int32_t), FFN_WORKSPACE_ALIGNMENT);
}

static int64_t workspace(const ffn_call *call) {
  const moe_call *layer = (const moe_call *)call;
  return ffn_inner_output_bytes(&layer->first) + ffn_inner_output_bytes(&layer->second) + index_bytes(layer) +
         ffn_max(ffn_product_workspace(call, &layer->first), ffn_product_workspace(call, &layer->second));
}

static ffn_groups group_slots(ffn_call *call, const ffn_mixing *piece, int32_t *indices) {
  const int32_t slots = (int32_t)piece->m * piece->choices.top_k;
  ffn_groups groups = {.experts = piece->experts, .rows_per_x = piece->choices.top_k, .most_rows = (int32_t)piece->m};
  if (slots <= call->backend->unsorted_slots) {
    groups.unsorted = piece->choices;
    return groups;
  }
  const ffn_sorting sorting = {piece->choices, slots, piece->experts, indices, indices + piece->experts + 1};
  call->status = call->backend->sort(&call->context, &sorting);
  groups.offsets = (ffn_indices){sorting.offsets, FFN_INT32, 0};
  groups.order = sorting.order;
  return groups;
}

static void run_piece(moe_call *layer, int64_t token, int64_t tokens, char *memory) {
  ffn_call *call = &layer->call;
  ffn_product first = layer->first, second = layer->second;
  ffn_mixing mixing = layer->mixing;
  ffn_indices *ids = &mixing.choices.ids;
  char *indices = memory + ffn_inner_output_bytes(&first) + ffn_inner_output_bytes(&second);
  second.x.data = first.out = memory;
  mixing.rows = second.out = memory + ffn_inner_output_bytes(&first);

  mixing.m = tokens;
  first.m = second.m = tokens * mixing.choices.top_k;
  if (token) {
    first.x.data = ffn_element(first.x.data, first.dtype, token * first.x.row_stride);
    ids->data = (const char *)ids->data + token * ids->row_stride * ffn_element_bytes(ids->dtype);
    mixing.weights = ffn_element(mixing.weights, mixing.weights_dtype, token * mixing.weights_stride);
    mixing.out = ffn_element(mixing.out, mixing.dtype, token * mixing.out_stride);
  }

  second.groups = first.groups = group_slots(call, &mixing, (int32_t *)indices);
  second.groups.rows_per_x = 1;
  second.groups.settled = first.n > 0;
  ffn_run_product(call, &first, indices + index_bytes(layer));
  ffn_run_product(call, &second, indices + index_bytes(layer));
  if (!call->status) call->status = call->backend->mix(&call->context, &mixing);
}

// Pieces are of even size, so that a few tokens left over never cost a reading of all the weights.
static void run(ffn_call *call, char *memory) {
  moe_call *layer = (moe_call *)call;
  const int64_t step = ffn_ceil_div(layer->tokens, ffn_ceil_div(layer->tokens, layer->mixing.m));
  for (int64_t token = 0; token < layer->tokens && !call->status; token += step)
    run_piece(layer, token, ffn_min(step, layer->tokens - token), memory);
}

static void size_pieces(moe_call *layer) {
  const int64_t top_k = ffn_max(layer->mixing.choices.top_k, 1);
  const int64_t copy_of_x = layer->first.batch_invariant ? ffn_ceil_div(layer->first.k + ROW_ALIGNMENT, top_k) : 0;
  const int64_t slot_bytes =
      (copy_of_x + layer->first.out_stride + layer->second.out_stride) * ffn_dtype_bytes(layer->first.dtype);
  layer->first.groups.rows_per_x = (int32_t)top_k;
  layer->mixing.m = ffn_min(layer->tokens, ffn_max(PIECE_BYTES / top_k / (slot_bytes + (int64_t)sizeof(int32_t)), 1));
  layer->first.m = layer->second.m = layer->mixing.m * layer->mixing.choices.top_k;
}

static ffn_call *describe(moe_call *layer, const ffn_context *context, const ffn_moe_args *given) {
  ffn_call *call = &layer->call;
  ffn_moe_args args;
  ffn_call_open(call, context, workspace, run);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_moe_args, out));

  layer->tokens = args.x.rows;
  layer->first = ffn_product_of(call, &args.x);
  layer->first.m = args.ids.columns;  // one token's worth, until the size of a piece is known
  ffn_set_experts(call, &layer->first, "gate", args.gate);
  ffn_set_gate_and_up(call, &layer->first, &FFN_GATE_AND_UP_OF(args));
  const ffn_indices ids = ffn_check_indices(call, "ids", &args.ids);
  ffn_check_shape(call, "ids", &args.ids, args.x.rows, args.ids.columns);
  ffn_check_range(call, "ids", " choices for each token", args.ids.columns, 0, FFN_MAX_EXPERTS);
  ffn_set_inner_output(call, &layer->first, ROW_ALIGNMENT);
  layer->second = ffn_down_product(call, &layer->first, args.down, args.down_bias);
  ffn_set_inner_output(call, &layer->second, ROW_ALIGNMENT);

  const ffn_operand weights = ffn_check_matrix(call, "weights", &args.weights, true);
  ffn_check_shape(call, "weights", &args.weights, args.ids.rows, args.ids.columns);
  if (args.weights.dtype != FFN_FLOAT32) ffn_check_dtype(call, "weights", args.weights.dtype, args.x.dtype);
  layer->mixing = (ffn_mixing){.n = layer->second.n,
                               .choices = {ids, (int32_t)args.ids.columns},
                               .experts = layer->first.groups.experts,
                               .dtype = args.x.dtype,
                               .weights_dtype = args.weights.dtype,
                               .weights = weights.data,
                               .weights_stride = weights.row_stride,
                               .rows_stride = layer->second.out_stride,
                               .out = args.out.data};
  layer->mixing.out_stride = ffn_check_output(call, "out", &args.out, args.x.rows, layer->second.n, args.x.dtype);
  if (!call->status) size_pieces(layer);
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
