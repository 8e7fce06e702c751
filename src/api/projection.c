#include "api/projection.h"

#include <inttypes.h>

// It is never taken in pieces, so every token is listed.
static void list_by_ids(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list) {
  const ffn_choices choices = ((const ffn_projection_call *)whole)->choices;
  const ffn_input input = ffn_steps_input(list, &whole->product, first_token, tokens);
  ffn_product grouped = whole->product;
  grouped.groups = ffn_steps_group(list, choices, tokens, grouped.groups.experts);
  grouped.groups.rows_per_x = whole->product.groups.rows_per_x;
  ffn_steps_multiply(list, &grouped, &input, grouped.m);
}

static void set_ids(ffn_projection_call *projection, const ffn_projection_args *args) {
  ffn_stepped_call *whole = &projection->whole;
  ffn_call *call = &whole->call;
  const int64_t tokens = args->ids->rows, top_k = args->ids->columns;
  const ffn_indices ids = ffn_check_indices(call, "ids", args->ids);
  ffn_check_range(call, "ids", " choices for each token", top_k, 1, FFN_MAX_EXPERTS);
  if (call->status) return;
  ffn_check_range(call, "ids", " rows", tokens, 0, FFN_MAX_GROUPED_ROWS / top_k);
  if (args->norm || ffn_is_given(args->residual))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected none with ids", args->norm ? "norm" : "residual");
  if (call->status) return;
  if (args->x->rows != tokens && args->x->rows != tokens * top_k)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "x: expected %" PRId64 " or %" PRId64 " rows to match ids, got %" PRId64,
                  tokens, tokens * top_k, args->x->rows);

  projection->choices = (ffn_choices){ids, (int32_t)top_k};
  whole->list_steps = list_by_ids;
  whole->tokens = whole->piece = tokens;
  whole->product.m = tokens * top_k;
  whole->product.groups.rows_per_x = args->x->rows == tokens ? (int32_t)top_k : 1;
}

ffn_product *ffn_begin_projection(ffn_projection_call *projection, const ffn_projection_args *args, const char *name,
                                  const ffn_weight *weight) {
  ffn_call *call = &projection->whole.call;
  ffn_product *product = ffn_begin_product_of(&projection->whole, args->x, NULL);
  if (ffn_is_given(args->ids)) {
    set_ids(projection, args);
    ffn_set_experts(call, product, name, weight);
  }
  product->norm = ffn_read_norm(call, args->norm, args->rounding, args->x->dtype, args->x->columns);
  return product;
}

void ffn_end_projection(ffn_projection_call *projection, const ffn_projection_args *args, ffn_dtype out_dtype) {
  ffn_stepped_call *whole = &projection->whole;
  ffn_set_residual(&whole->call, &whole->product, args->residual, args->out);
  ffn_set_output(&whole->call, &whole->product, args->out, out_dtype);
  if (args->norm && !whole->call.status) ffn_limit_pieces(whole, ffn_steps_copy_bytes(&whole->product, NULL));
}
