#include "api/products.h"

#include <inttypes.h>

enum { PIECE_BYTES = 768 << 20 };  // of workspace for the tokens taken at once; the rest of 1 GiB is the products' own

void ffn_move_to_piece(ffn_product *listed, int64_t first_token) {
  if (first_token == 0) return;
  listed->out = (char *)listed->out + first_token * ffn_out_row_bytes(listed);
  listed->residual = ffn_addend_from_row(listed->residual, first_token);
}

static void list_one_product(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list) {
  const ffn_input input = ffn_steps_input(list, &whole->product, first_token, tokens);
  ffn_move_to_piece(ffn_steps_multiply(list, &whole->product, &input, tokens), first_token);
}

static int64_t size_largest_piece(const ffn_call *call) {
  const ffn_stepped_call *whole = (const ffn_stepped_call *)call;
  ffn_steps list;
  ffn_steps_begin_sizing(&list, call->backend, &call->context);
  whole->list_steps(whole, 0, whole->piece, &list);
  ffn_steps_end_stage(&list);
  return list.needed;
}

// Pieces are of even size, so that a few tokens left over never cost a reading of all the weights.
static void run_pieces(ffn_call *call, char *workspace) {
  const ffn_stepped_call *whole = (const ffn_stepped_call *)call;
  const int64_t size = ffn_ceil_div(whole->tokens, ffn_ceil_div(whole->tokens, whole->piece));
  for (int64_t token = 0; token < whole->tokens && !call->status; token += size) {
    ffn_steps list;
    ffn_steps_begin(&list, call->backend, &call->context, workspace);
    whole->list_steps(whole, token, ffn_min(size, whole->tokens - token), &list);
    ffn_steps_end_stage(&list);
    call->status = list.status;
  }
}

void ffn_stepped_call_open(ffn_stepped_call *whole, const ffn_context *context, ffn_step_lister *list_steps) {
  ffn_call_open(&whole->call, context, size_largest_piece, run_pieces);
  whole->list_steps = list_steps ? list_steps : list_one_product;
}

void ffn_limit_pieces(ffn_stepped_call *whole, int64_t token_bytes) {
  whole->piece = ffn_min(whole->tokens, ffn_max(PIECE_BYTES / ffn_max(token_bytes, 1), 1));
}

void ffn_begin_next_product(const ffn_call *call, ffn_product *product, int64_t m, int64_t k, ffn_dtype x_dtype) {
  *product = (ffn_product){.m = m,
                           .k = k,
                           .x_dtype = x_dtype,
                           .alpha = 1,
                           .constant_weights = call->context.flags & FFN_CONSTANT_WEIGHTS,
                           .has_model_weights = call->context.flags & FFN_CONSTANT_WEIGHTS,
                           .may_be_unaligned = call->context.flags & FFN_UNALIGNED_WEIGHTS,
                           .may_quantize_x = call->context.flags & FFN_QUANTIZE_X,
                           .batch_invariant = call->context.flags & FFN_BATCH_INVARIANT,
                           .groups.rows_per_x = 1};
}

ffn_product *ffn_begin_product(ffn_stepped_call *whole, int64_t m, int64_t k, ffn_dtype x_dtype) {
  whole->tokens = whole->piece = m;
  ffn_begin_next_product(&whole->call, &whole->product, m, k, x_dtype);
  return &whole->product;
}

ffn_product *ffn_begin_product_of(ffn_stepped_call *whole, const ffn_matrix *x, const ffn_matrix *out) {
  ffn_product *product = ffn_begin_product(whole, x->rows, x->columns, x->dtype);
  product->x = ffn_check_matrix(&whole->call, "x", x, !out || !ffn_same_matrix(x, out));
  return product;
}

void ffn_set_experts(ffn_call *call, ffn_product *product, const char *name, const ffn_weight *weight) {
  ffn_weight copy;
  ffn_copy_weight(call, name, weight, &copy);
  ffn_check_range(call, name, " experts", copy.experts, 1, FFN_MAX_EXPERTS);
  product->groups.experts = call->status ? 1 : (int32_t)copy.experts;
}

void ffn_set_projection(ffn_call *call, ffn_product *product, int slot, ffn_projection given, const char *source) {
  const bool any_will_do = given.takes_any_dtype || product->x_dtype == FFN_FLOAT32;
  const ffn_dtype expected = any_will_do ? FFN_ANY_DTYPE : product->x_dtype;
  ffn_weight copy;
  product->weight[slot] = ffn_read_weight(call, given.name, given.weight, product->groups.experts, &copy);
  product->paired = slot == 1;
  if (slot == 0) product->n = copy.rows;
  if (ffn_native_dtype(product->weight[slot].format) && !(given.takes_float32 && copy.dtype == FFN_FLOAT32))
    ffn_check_dtype(call, given.name, copy.dtype, expected);
  if (copy.rows != product->n || copy.columns != product->k)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "%s: expected shape [%" PRId64 ", %" PRId64 "] to match %s, got [%" PRId64 ", %" PRId64 "]",
                  given.name, product->n, product->k, source, copy.rows, copy.columns);
  if (given.bias)
    product->bias[slot] =
        ffn_read_bias(call, given.bias_name, given.bias, product->groups.experts, product->n, expected);
}

void ffn_set_residual(ffn_call *call, ffn_product *product, const ffn_matrix *residual, const ffn_matrix *out) {
  product->residual = ffn_read_residual(call, residual, out, product->m, product->n);
  product->beta = 1;
}

void ffn_set_output(ffn_call *call, ffn_product *product, const ffn_matrix *out, ffn_dtype expected) {
  product->out = out->data;
  product->out_dtype = out->dtype;
  product->out_stride = ffn_check_output(call, "out", out, product->m, product->n, expected);
}

void ffn_set_inner_output(ffn_call *call, ffn_product *product, ffn_dtype dtype, int64_t alignment) {
  if (call->status) return;
  product->out_dtype = dtype;
  product->out_stride = ffn_round_up(product->n, alignment);
  ffn_region region = {0};
  if (!ffn_region_span(&region, product->out_dtype, product->m, product->out_stride, product->out_stride, 1))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "x: expected a hidden layer of at most 2^52 bytes, got %" PRId64 " rows of %" PRId64, product->m,
                  product->n);
}
