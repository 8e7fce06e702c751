// Builds products from checked operands, and runs the operations that are made of them.
#pragma once

#include "api/formulas.h"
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

// Limits the pieces by the bytes of workspace that each token takes.
void ffn_limit_pieces(ffn_stepped_call *whole, int64_t token_bytes);

// Makes a listed product write its part of the output, and add its part of the residual.
void ffn_move_to_piece(ffn_product *listed, int64_t first_token);

// Begins the first product: of an x that the caller then supplies, or of this one. `out` is NULL unless it may be x.
ffn_product *ffn_begin_product(ffn_stepped_call *whole, int64_t m, int64_t k, ffn_dtype x_dtype);
ffn_product *ffn_begin_product_of(ffn_stepped_call *whole, const ffn_matrix *x, const ffn_matrix *out);

// Begins a later one.
void ffn_begin_next_product(const ffn_call *call, ffn_product *product, int64_t m, int64_t k, ffn_dtype x_dtype);

// Makes the product a grouped one, with as many experts as this weight has.
void ffn_set_experts(ffn_call *call, ffn_product *product, const char *name, const ffn_weight *weight);

typedef struct {
  const char *name, *bias_name;
  const ffn_weight *weight, *bias;  // the second is optional
  bool takes_float32;               // beside a 16-bit x
  bool takes_any_dtype;
} ffn_projection;

// Slot 0 sets n, and slot 1 makes a pair. `source` says in words what fixes the weight's column count.
void ffn_set_projection(ffn_call *call, ffn_product *product, int slot, ffn_projection given, const char *source);

// Sets the caller's output, after any residual.
void ffn_set_output(ffn_call *call, ffn_product *product, const ffn_matrix *out, ffn_dtype expected);
void ffn_set_residual(ffn_call *call, ffn_product *product, const ffn_matrix *residual, const ffn_matrix *out);

// Lays out a result that goes to the workspace, in rows of a multiple of `alignment` elements.
void ffn_set_inner_output(ffn_call *call, ffn_product *product, ffn_dtype dtype, int64_t alignment);

static inline int64_t ffn_out_row_bytes(const ffn_product *product) {
  return product->out_stride * ffn_dtype_bytes(product->out_dtype);
}
