// Builds products from checked operands, and runs the operations that are made of them.
#pragma once

#include "api/weights.h"
#include "core/steps.h"

// An operation that is a list of steps. A batch whose rows would not fit the workspace is taken in pieces.
typedef struct ffn_stepped_call ffn_stepped_call;
typedef void ffn_step_lister(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list);

struct ffn_stepped_call {
  ffn_call call;
  ffn_step_lister *list_steps;
  int64_t tokens, piece;  // the second is the most tokens in one
  ffn_product product;    // the first, which reads x
};

// With NULL for the lister, the operation is that one product.
void ffn_stepped_call_open(ffn_stepped_call *whole, const ffn_context *context, ffn_step_lister *list_steps);

// Limits the pieces by the bytes of workspace that each token takes, apart from any copies of the inputs.
void ffn_limit_pieces(ffn_stepped_call *whole, const ffn_product *down, int64_t token_bytes);

// Begins the first product: of an x that the caller then supplies, or of this one.
ffn_product *ffn_begin_product(ffn_stepped_call *whole, int64_t m, int64_t k, ffn_dtype x_dtype);
ffn_product *ffn_begin_product_of(ffn_stepped_call *whole, const ffn_matrix *x);

// Makes the product a grouped one, with as many experts as this weight has.
void ffn_set_experts(ffn_call *call, ffn_product *product, const char *name, const ffn_weight *weight);

// Slot 0 sets n, and slot 1 makes a pair. `source` says in words what fixes the weight's column count.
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

static inline int64_t ffn_out_row_bytes(const ffn_product *product) {
  return product->out_stride * ffn_dtype_bytes(product->out_dtype);
}

// The product that reads the first one's result.
void ffn_set_down(ffn_call *call, const ffn_product *first, ffn_product *second, const ffn_weight *down,
                  const ffn_weight *bias);
