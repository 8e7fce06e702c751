#include "api/layer.h"

// In elements. Every row of a dense layer starts on a cache line of either device. Experts have many more rows.
enum { DENSE_ALIGNMENT = 64, EXPERTS_ALIGNMENT = 8 };

void ffn_set_gate_and_up(ffn_call *call, ffn_product *product, const ffn_layer *layer) {
  ffn_set_projection(call, product, 0, layer->gate, "the columns of x");
  ffn_set_projection(call, product, 1, layer->up, layer->gate.name);
  product->activates = true;
  product->gate = ffn_check_gate(call, &layer->activation, layer->rounding, product->x_dtype);
}

static void set_up_alone(ffn_call *call, ffn_product *product, const ffn_layer *layer) {
  if (layer->gate.bias)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected none in a layer without a gate", layer->gate.bias_name);
  ffn_set_projection(call, product, 0, layer->up, "the columns of x");
  product->activates = true;
  product->gate = ffn_check_activation(call, &layer->activation, layer->rounding, product->x_dtype);
}

void ffn_set_layer(ffn_call *call, ffn_product *first, ffn_product *second, const ffn_layer *layer,
                   ffn_dtype out_dtype) {
  (layer->gate.weight ? ffn_set_gate_and_up : set_up_alone)(call, first, layer);
  // A CPU activates short rows together, if no gaps lie between them.
  const bool adjoins = call->context.device == FFN_DEVICE_CPU && first->n < DENSE_ALIGNMENT;
  const int64_t dense_alignment = adjoins ? 1 : DENSE_ALIGNMENT;
  ffn_set_inner_output(call, first, first->x_dtype, first->groups.experts ? EXPERTS_ALIGNMENT : dense_alignment);

  ffn_projection down = layer->down;
  down.takes_float32 = out_dtype == FFN_FLOAT32;
  ffn_begin_next_product(call, second, first->m, first->n, first->x_dtype);
  second->groups.experts = first->groups.experts;
  ffn_set_projection(call, second, 0, down, first->paired ? "the rows of gate" : "the rows of up");
}

ffn_product *ffn_list_layer(ffn_steps *list, const ffn_product *first, const ffn_product *second,
                            const ffn_input *input, int64_t rows) {
  ffn_product *listed = ffn_steps_multiply(list, first, input, rows);
  listed->out = ffn_steps_take(list, rows * ffn_out_row_bytes(listed));
  return ffn_steps_multiply_result(list, second);
}

int64_t ffn_layer_token_bytes(const ffn_product *first, const ffn_product *second) {
  return first->groups.rows_per_x * ffn_out_row_bytes(first) + ffn_steps_copy_bytes(first, second);
}
