// An expert layer is a sort of the slots by expert, two grouped products with a row for each slot, and a weighted sum.
#pragma once

#include "api/layer.h"

// The first product is the stepped call's.
typedef struct {
  ffn_stepped_call whole;
  ffn_product down;
  ffn_mixing mixing;
} ffn_experts_call;

// Describes the products of a call whose x has been read.
void ffn_set_expert_layer(ffn_experts_call *experts, const ffn_layer *layer, int64_t top_k, ffn_dtype out_dtype);

// Describes the sum, but for its choices and their weights. It comes after every other operand.
void ffn_set_mixed_output(ffn_experts_call *experts, const ffn_matrix *residual, const ffn_matrix *out);

int64_t ffn_experts_token_bytes(const ffn_experts_call *experts);

// `mixing` is the call's, with its choices, their weights and any shared expert for this piece.
void ffn_list_experts(const ffn_experts_call *experts, const ffn_input *input, ffn_mixing mixing, int64_t first_token,
                      int64_t tokens, ffn_steps *list);
