// The two products of an MLP, dense or with experts, and the hidden layer between them.
#pragma once

#include "api/products.h"

typedef struct {
  ffn_projection gate, up, down;  // the first has no weight in a layer without a gate
  ffn_activation activation;
  ffn_rounding rounding;
} ffn_layer;

// From an operation's arguments. FFN_GATE_AND_UP_OF leaves out down.
#define FFN_PROJECTION_OF(args, field) \
  { .name = #field, .bias_name = #field "_bias", .weight = (args).field, .bias = (args).field##_bias }
#define FFN_GATE_AND_UP_OF(args)                                                                             \
  .gate = FFN_PROJECTION_OF(args, gate), .up = FFN_PROJECTION_OF(args, up), .activation = (args).activation, \
  .rounding = (args).rounding
#define FFN_LAYER_OF(args) ((ffn_layer){FFN_GATE_AND_UP_OF(args), .down = FFN_PROJECTION_OF(args, down)})

void ffn_set_gate_and_up(ffn_call *call, ffn_product *product, const ffn_layer *layer);

// `first` has been begun, and `second` is left without an output, which will have `out_dtype`.
void ffn_set_layer(ffn_call *call, ffn_product *first, ffn_product *second, const ffn_layer *layer,
                   ffn_dtype out_dtype);

// Lists both, and returns the second.
ffn_product *ffn_list_layer(ffn_steps *list, const ffn_product *first, const ffn_product *second,
                            const ffn_input *input, int64_t rows);

// The workspace that they take for each token, apart from the second's output.
int64_t ffn_layer_token_bytes(const ffn_product *first, const ffn_product *second);
