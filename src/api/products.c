#include "api/products.h"

#include <inttypes.h>

enum { PIECE_BYTES = 768 << 20 };  // of workspace for the tokens taken at once; the rest of 1 GiB is the products' own

static void list_one_product(const ffn_stepped_call *whole, int64_t first_token, int64_t tokens, ffn_steps *list) {
  ffn_steps_multiply(list, &whole->product, first_token, tokens);
}

static int64_t size_largest_piece(const ffn_call *call) {
  const ffn_stepped_call *whole = (const ffn_stepped_call *)call;
  ffn_steps list;
  ffn_steps_begin(&list, call->backend, &call->context, NULL);
  whole->list_steps(whole, 0, whole->piece, &list);
  return ffn_steps_workspace(&list);
}

// Pieces are of even size, so that a few tokens left over never cost a reading of all the weights.
static void run_pieces(ffn_call *call, char *workspace) {
  const ffn_stepped_call *whole = (const ffn_stepped_call *)call;
  const int64_t size = ffn_ceil_div(whole->tokens, ffn_ceil_div(whole->tokens, whole->piece));
  for (int64_t token = 0; token < whole->tokens && !call->status; token += size) {
    ffn_steps list;
    ffn_steps_begin(&list, call->backend, &call->context, workspace);
    whole->list_steps(whole, token, ffn_min(size, whole->tokens - token), &list);
    call->status = ffn_steps_run(&list);
  }
}

void ffn_stepped_call_open(ffn_stepped_call *whole, const ffn_context *context, ffn_step_lister *list_steps) {
  ffn_call_open(&whole->call, context, size_largest_piece, run_pieces);
  whole->list_steps = list_steps ? list_steps : list_one_product;
}

void ffn_limit_pieces(ffn_stepped_call *whole, const ffn_product *down, int64_t token_bytes) {
  token_bytes += ffn_steps_copy_bytes(&whole->product, down);
  whole->piece = ffn_min(whole->tokens, ffn_max(PIECE_BYTES / ffn_max(token_bytes, 1), 1));
}

static void begin(const ffn_call *call, ffn_product *product, int64_t m, int64_t k, ffn_dtype x_dtype) {
  *product = (ffn_product){.m = m,
                           .k = k,
                           .x_dtype = x_dtype,
                           .alpha = 1,
                           .constant_weights = call->context.flags & FFN_CONSTANT_WEIGHTS,
                           .may_quantize_x = call->context.flags & FFN_QUANTIZE_X,
                           .batch_invariant = call->context.flags & FFN_BATCH_INVARIANT,
                           .groups.rows_per_x = 1};
}

ffn_product *ffn_begin_product(ffn_stepped_call *whole, int64_t m, int64_t k, ffn_dtype x_dtype) {
  whole->tokens = whole->piece = m;
  begin(&whole->call, &whole->product, m, k, x_dtype);
  return &whole->product;
}

ffn_product *ffn_begin_product_of(ffn_stepped_call *whole, const ffn_matrix *x) {
  ffn_product *product = ffn_begin_product(whole, x->rows, x->columns, x->dtype);
  product->x = ffn_check_matrix(&whole->call, "x", x, true);
  return product;
}

void ffn_set_experts(ffn_call *call, ffn_product *product, const char *name, const ffn_weight *weight) {
  ffn_weight copy;
  ffn_copy_weight(call, name, weight, &copy);
  ffn_check_range(call, name, " experts", copy.experts, 1, FFN_MAX_EXPERTS);
  product->groups.experts = call->status ? 1 : (int32_t)copy.experts;
}

void ffn_set_weight(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *weight,
                    const char *source) {
  ffn_weight copy;
  product->weight[slot] = ffn_read_weight(call, name, weight, product->groups.experts, &copy);
  product->paired = slot == 1;
  if (slot == 0) product->n = copy.rows;
  if (ffn_native_dtype(product->weight[slot].format)) ffn_check_dtype(call, name, copy.dtype, product->x_dtype);
  if (copy.rows != product->n || copy.columns != product->k)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "%s: expected shape [%" PRId64 ", %" PRId64 "] to match %s, got [%" PRId64 ", %" PRId64 "]", name,
                  product->n, product->k, source, copy.rows, copy.columns);
}

void ffn_set_bias(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *bias) {
  if (bias)
    product->bias[slot] = ffn_read_bias(call, name, bias, product->groups.experts, product->n, product->x_dtype);
}

void ffn_set_gate_and_up(ffn_call *call, ffn_product *product, const ffn_gated_linear_args *args) {
  ffn_set_weight(call, product, 0, "gate", args->gate, "the columns of x");
  ffn_set_weight(call, product, 1, "up", args->up, "gate");
  ffn_set_bias(call, product, 0, "gate_bias", args->gate_bias);
  ffn_set_bias(call, product, 1, "up_bias", args->up_bias);
  product->activates = true;
  product->gate = ffn_check_gate(call, &args->activation, args->rounding, product->x_dtype);
}

void ffn_set_output(ffn_call *call, ffn_product *product, const ffn_matrix *out, ffn_dtype expected) {
  product->out = out->data;
  product->out_dtype = out->dtype;
  product->out_stride = ffn_check_output(call, "out", out, product->m, product->n, expected);
}

void ffn_set_inner_output(ffn_call *call, ffn_product *product, int64_t alignment) {
  if (call->status) return;
  product->out_dtype = product->x_dtype;
  product->out_stride = ffn_round_up(product->n, alignment);
  ffn_region region = {0};
  if (!ffn_region_span(&region, product->out_dtype, product->m, product->out_stride, product->out_stride, 1))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "x: expected a hidden layer of at most 2^52 bytes, got %" PRId64 " rows of %" PRId64, product->m,
                  product->n);
}

void ffn_set_down(ffn_call *call, const ffn_product *first, ffn_product *second, const ffn_weight *down,
                  const ffn_weight *bias) {
  begin(call, second, first->m, first->n, first->x_dtype);
  second->groups.experts = first->groups.experts;
  ffn_set_weight(call, second, 0, "down", down, "the rows of gate");
  ffn_set_bias(call, second, 0, "down_bias", bias);
}
