// Builds products from checked operands, and runs them.
#pragma once

#include "api/operands.h"

// A call that is one product.
typedef struct {
  ffn_call call;
  ffn_product product;
} ffn_product_call;

void ffn_product_call_open(ffn_product_call *whole, const ffn_context *context);

// A product whose x the caller then supplies, and one with that x.
ffn_product ffn_product_for(const ffn_call *call, int64_t m, int64_t k, ffn_dtype dtype);
ffn_product ffn_product_of(ffn_call *call, const ffn_matrix *x);

// Makes the product a grouped one, with as many experts as this weight has.
void ffn_set_experts(ffn_call *call, ffn_product *product, const char *name, const ffn_weight *weight);

// Slot 0 sets n. Slot 1 makes the product gated. `source` says in words what fixes the weight's column count.
void ffn_set_weight(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *weight,
                    const char *source);
void ffn_set_bias(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *bias);
void ffn_set_gate_and_up(ffn_call *call, ffn_product *product, const ffn_gated_linear_args *args);
void ffn_set_output(ffn_call *call, ffn_product *product, const ffn_matrix *out, ffn_dtype expected);

// The fields that another operation's arguments have in common with those of ffn_gated_linear.
#define FFN_GATE_AND_UP_OF(args)                          \
  ((ffn_gated_linear_args){.rounding = (args).rounding,   \
                           .gate = (args).gate,           \
                           .up = (args).up,               \
                           .gate_bias = (args).gate_bias, \
                           .up_bias = (args).up_bias,     \
                           .activation = (args).activation})

// Lays out a result that goes to the workspace, in rows of a multiple of `alignment` elements.
void ffn_set_inner_output(ffn_call *call, ffn_product *product, int64_t alignment);
int64_t ffn_inner_output_bytes(const ffn_product *product);

// The product that reads the first one's inner output. It also becomes the first one's `next`.
ffn_product ffn_down_product(ffn_call *call, ffn_product *first, const ffn_weight *down, const ffn_weight *bias);

// Both pass over a product with no output.
int64_t ffn_product_workspace(const ffn_call *call, const ffn_product *product);
void ffn_run_product(ffn_call *call, const ffn_product *product, char *workspace);
