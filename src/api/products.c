#include "api/products.h"

#include <inttypes.h>

static bool is_empty(const ffn_product *product) { return product->m == 0 || product->n == 0; }

int64_t ffn_product_workspace(const ffn_call *call, const ffn_product *product) {
  return is_empty(product) ? 0 : call->backend->product_workspace(&call->context, product);
}

void ffn_run_product(ffn_call *call, const ffn_product *product, char *workspace) {
  if (!call->status && !is_empty(product)) call->status = call->backend->product(&call->context, product, workspace);
}

static int64_t size_alone(const ffn_call *call) {
  return ffn_product_workspace(call, &((const ffn_product_call *)call)->product);
}

static void run_alone(ffn_call *call, char *workspace) {
  ffn_run_product(call, &((ffn_product_call *)call)->product, workspace);
}

void ffn_product_call_open(ffn_product_call *whole, const ffn_context *context) {
  ffn_call_open(&whole->call, context, size_alone, run_alone);
}

ffn_product ffn_product_for(const ffn_call *call, int64_t m, int64_t k, ffn_dtype dtype) {
  return (ffn_product){.m = m,
                       .k = k,
                       .dtype = dtype,
                       .alpha = 1,
                       .beta = 1,
                       .constant_weights = call->context.flags & FFN_CONSTANT_WEIGHTS,
                       .batch_invariant = call->context.flags & FFN_BATCH_INVARIANT,
                       .groups.rows_per_x = 1};
}

ffn_product ffn_product_of(ffn_call *call, const ffn_matrix *x) {
  ffn_product product = ffn_product_for(call, x->rows, x->columns, x->dtype);
  product.x = ffn_check_matrix(call, "x", x, true);
  return product;
}

void ffn_set_experts(ffn_call *call, ffn_product *product, const char *name, const ffn_weight *weight) {
  ffn_weight copy;
  ffn_call_read(call, name, weight, &copy, sizeof copy, FFN_SIZE_THROUGH(ffn_weight, column_stride));
  ffn_check_range(call, name, " experts", copy.experts, 1, FFN_MAX_EXPERTS);
  product->groups.experts = call->status ? 1 : (int32_t)copy.experts;
}

void ffn_set_weight(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *weight,
                    const char *source) {
  ffn_weight copy;
  product->weight[slot] = ffn_read_weight(call, name, weight, product->groups.experts, &copy);
  product->expert_stride[slot] = copy.expert_stride;
  product->gated = slot == 1;
  if (slot == 0) product->n = copy.rows;
  ffn_check_dtype(call, name, copy.dtype, product->dtype);
  if (copy.rows != product->n || copy.columns != product->k)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "%s: expected shape [%" PRId64 ", %" PRId64 "] to match %s, got [%" PRId64 ", %" PRId64 "]", name,
                  product->n, product->k, source, copy.rows, copy.columns);
}

void ffn_set_bias(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *bias) {
  if (bias)
    product->addend[slot] = ffn_read_bias(call, name, bias, product->groups.experts, product->n, product->dtype);
}

void ffn_set_gate_and_up(ffn_call *call, ffn_product *product, const ffn_gated_linear_args *args) {
  ffn_set_weight(call, product, 0, "gate", args->gate, "the columns of x");
  ffn_set_weight(call, product, 1, "up", args->up, "gate");
  ffn_set_bias(call, product, 0, "gate_bias", args->gate_bias);
  ffn_set_bias(call, product, 1, "up_bias", args->up_bias);
  product->gate = ffn_check_gate(call, &args->activation, args->rounding);
}

void ffn_set_output(ffn_call *call, ffn_product *product, const ffn_matrix *out, ffn_dtype expected) {
  product->out = out->data;
  product->out_dtype = out->dtype;
  product->out_stride = ffn_check_output(call, "out", out, product->m, product->n, expected);
}

void ffn_set_inner_output(ffn_call *call, ffn_product *product, int64_t alignment) {
  if (call->status) return;
  product->out_dtype = product->dtype;
  product->out_stride = ffn_round_up(product->n, alignment);
  ffn_region region = {0};
  if (!ffn_region_span(&region, product->dtype, product->m, product->out_stride, product->out_stride, 1))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "x: expected a hidden layer of at most 2^52 bytes, got %" PRId64 " rows of %" PRId64, product->m,
                  product->n);
}

int64_t ffn_inner_output_bytes(const ffn_product *product) {
  return ffn_round_up(product->m * product->out_stride * ffn_dtype_bytes(product->dtype), FFN_WORKSPACE_ALIGNMENT);
}

ffn_product ffn_down_product(ffn_call *call, ffn_product *first, const ffn_weight *down, const ffn_weight *bias) {
  ffn_product second = ffn_product_for(call, first->m, first->n, first->dtype);
  second.x = (ffn_operand){NULL, first->out_stride, 1};
  second.inner_x = true;
  second.groups.experts = first->groups.experts;
  // A back end starts a product only when all work before the previous one has ended, unless that one's weights were
  // declared constant too. So nothing can still be writing `down`.
  second.constant_weights |= first->n > 0;
  ffn_set_weight(call, &second, 0, "down", down, "the rows of gate");
  ffn_set_bias(call, &second, 0, "down_bias", bias);
  first->next.weight = second.weight[0];
  first->next.n = second.n;
  first->next.expert_stride = second.expert_stride[0];
  return second;
}
