// An operation that is one product. With ids, each of its rows meets the expert that they name.
#pragma once

#include "api/products.h"

typedef struct {
  ffn_stepped_call whole;
  ffn_choices choices;
} ffn_projection_call;

// What ffn_linear and ffn_gated_linear have in common.
typedef struct {
  const ffn_matrix *x, *ids, *residual, *out;
  const ffn_norm *norm;
  ffn_rounding rounding;
} ffn_projection_args;

// The weights are set between these two. `weight` is the first of them.
ffn_product *ffn_begin_projection(ffn_projection_call *projection, const ffn_projection_args *args, const char *name,
                                  const ffn_weight *weight);
void ffn_end_projection(ffn_projection_call *projection, const ffn_projection_args *args, ffn_dtype out_dtype);
