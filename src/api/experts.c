#include "api/experts.h"

enum { ROW_ALIGNMENT = 8 };  // elements

void ffn_set_expert_layer(ffn_experts_call *experts, const ffn_layer *layer, int64_t top_k, ffn_dtype out_dtype) {
  ffn_call *call = &experts->whole.call;
  ffn_product *first = &experts->whole.product, *down = &experts->down;
  const ffn_projection *leading = layer->gate.weight ? &layer->gate : &layer->up;
  first->m = top_k;  // one token's slots, which is the least that a piece has
  first->groups.rows_per_x = (int32_t)ffn_min(ffn_max(top_k, 1), FFN_MAX_EXPERTS);
  ffn_set_experts(call, first, leading->name, leading->weight);
  ffn_set_layer(call, first, down, layer, out_dtype);
  ffn_check_dtype(call, "out", out_dtype, FFN_ANY_DTYPE);
  ffn_set_inner_output(call, down, out_dtype, ROW_ALIGNMENT);
  experts->mixing = (ffn_mixing){.n = down->n,
                                 .choices.top_k = (int32_t)top_k,
                                 .experts = first->groups.experts,
                                 .dtype = out_dtype,
                                 .rows_stride = down->out_stride};
}

void ffn_set_mixed_output(ffn_experts_call *experts, const ffn_matrix *residual, const ffn_matrix *out) {
  ffn_call *call = &experts->whole.call;
  ffn_mixing *mixing = &experts->mixing;
  mixing->residual = ffn_read_residual(call, residual, out, experts->whole.tokens, mixing->n);
  mixing->out = out->data;
  mixing->out_stride = ffn_check_output(call, "out", out, experts->whole.tokens, mixing->n, FFN_ANY_DTYPE);
}

int64_t ffn_experts_token_bytes(const ffn_experts_call *experts) {
  const ffn_product *first = &experts->whole.product;
  const int64_t slot_bytes = ffn_out_row_bytes(&experts->down) + (int64_t)sizeof(int32_t);
  return ffn_layer_token_bytes(first, &experts->down) + first->groups.rows_per_x * slot_bytes;
}

void ffn_list_experts(const ffn_experts_call *experts, const ffn_input *input, ffn_mixing mixing, int64_t first_token,
                      int64_t tokens, ffn_steps *list) {
  const int64_t slots = tokens * mixing.choices.top_k;
  ffn_product grouped = experts->whole.product;
  grouped.groups = ffn_steps_group(list, mixing.choices, tokens, mixing.experts);
  ffn_product *down = ffn_list_layer(list, &grouped, &experts->down, input, slots);

  mixing.m = tokens;
  mixing.rows = down->out = ffn_steps_take(list, slots * ffn_out_row_bytes(down));
  mixing.residual = ffn_addend_from_row(mixing.residual, first_token);
  if (first_token) mixing.out = ffn_element(mixing.out, mixing.dtype, first_token * mixing.out_stride);
  ffn_steps_mix(list, &mixing);
}
