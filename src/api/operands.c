#include "api/operands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define SHAPE "[%" PRId64 ", %" PRId64 "]"

static const char *dtype_name(ffn_dtype dtype) {
  switch (dtype) {
    case FFN_FLOAT32: return "float32";
    case FFN_FLOAT16: return "float16";
    case FFN_BFLOAT16: return "bfloat16";
    default: return NULL;
  }
}

void ffn_check_dtype(ffn_call *call, const char *name, ffn_dtype dtype, ffn_dtype expected) {
  if (call->status) return;
  if (!dtype_name(dtype))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected dtype float32, float16 or bfloat16, got the value %d", name,
                  dtype);
  else if (expected != FFN_ANY_DTYPE && dtype != expected)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected the input's dtype, %s, got %s", name, dtype_name(expected),
                  dtype_name(dtype));
}

void ffn_check_shape(ffn_call *call, const char *name, const ffn_matrix *matrix, int64_t rows, int64_t columns) {
  if (matrix->rows != rows || matrix->columns != columns)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected shape " SHAPE ", got " SHAPE, name, rows, columns,
                  matrix->rows, matrix->columns);
}

void ffn_check_reserved(ffn_call *call, const char *name, int64_t reserved) {
  if (reserved) ffn_call_fail(call, FFN_UNSUPPORTED, "%s.reserved: expected 0, got %" PRId64, name, reserved);
}

// The stride of a dimension with one element means nothing, so it is replaced by one that suits the fast kernels.
static ffn_operand check_layout(ffn_call *call, const char *name, ffn_dtype dtype, int64_t rows, int64_t columns,
                                ffn_operand operand, bool is_used) {
  ffn_region region = {.name = name, .data = operand.data};
  if (rows < 0 || columns < 0)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected sizes of 0 or more, got " SHAPE, name, rows, columns);
  else if (!ffn_region_span(&region, dtype, rows, columns, operand.row_stride, operand.column_stride))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "%s: expected at most 2^52 bytes, got shape " SHAPE " with strides " SHAPE, name, rows, columns,
                  operand.row_stride, operand.column_stride);
  if (call->status || region.runs == 0) return (ffn_operand){NULL, 0, 1};
  if (is_used) call->regions[call->region_count++] = region;
  if (columns == 1) operand.column_stride = 1;
  if (rows == 1) operand.row_stride = ffn_round_up(columns, 8);
  return operand;
}

ffn_operand ffn_check_matrix(ffn_call *call, const char *name, const ffn_matrix *matrix, bool is_read) {
  ffn_check_reserved(call, name, matrix->reserved);
  ffn_check_dtype(call, name, matrix->dtype, FFN_ANY_DTYPE);
  return check_layout(call, name, matrix->dtype, matrix->rows, matrix->columns,
                      (ffn_operand){matrix->data, matrix->row_stride, 1}, is_read);
}

ffn_product *ffn_add_product(ffn_call *call, int64_t m, int64_t k, ffn_dtype dtype) {
  ffn_product *product = &call->products[call->product_count++];
  *product = (ffn_product){.m = m, .k = k, .dtype = dtype, .alpha = 1, .beta = 1};
  product->constant_weights = call->context.flags & FFN_CONSTANT_WEIGHTS;
  return product;
}

ffn_product *ffn_add_product_of(ffn_call *call, const ffn_matrix *x) {
  ffn_product *product = ffn_add_product(call, x->rows, x->columns, x->dtype);
  product->x = ffn_check_matrix(call, "x", x, true);
  return product;
}

static ffn_operand read_weight(ffn_call *call, const char *name, const ffn_weight *given, ffn_weight *weight) {
  ffn_call_read(call, name, given, weight, sizeof *weight, FFN_SIZE_THROUGH(ffn_weight, column_stride));
  ffn_check_dtype(call, name, weight->dtype, FFN_ANY_DTYPE);
  if (weight->experts != 0 && weight->experts != 1)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected 1 expert, got %" PRId64, name, weight->experts);
  return check_layout(call, name, weight->dtype, weight->rows, weight->columns,
                      (ffn_operand){weight->data, weight->row_stride, weight->column_stride}, true);
}

void ffn_set_weight(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *weight,
                    const char *source) {
  ffn_weight copy;
  product->weight[slot] = read_weight(call, name, weight, &copy);
  product->gated = slot == 1;
  if (slot == 0) product->n = copy.rows;
  ffn_check_dtype(call, name, copy.dtype, product->dtype);
  if (copy.rows != product->n || copy.columns != product->k)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected shape " SHAPE " to match %s, got " SHAPE, name, product->n,
                  product->k, source, copy.rows, copy.columns);
}

void ffn_set_bias(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *bias) {
  if (!bias) return;
  ffn_weight copy;
  const ffn_operand operand = read_weight(call, name, bias, &copy);
  if (copy.dtype != FFN_FLOAT32) ffn_check_dtype(call, name, copy.dtype, product->dtype);
  if (copy.columns != 1)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected 1 column, got %" PRId64, name, copy.columns);
  if (copy.rows != product->n)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected length %" PRId64 ", got %" PRId64, name, product->n,
                  copy.rows);
  product->addend[slot] = (ffn_addend){operand.data, 0, operand.row_stride, copy.dtype};
}

int64_t ffn_check_output(ffn_call *call, const ffn_matrix *out, int64_t rows, int64_t columns, ffn_dtype expected) {
  const int index = call->region_count;
  const ffn_operand operand = ffn_check_matrix(call, "out", out, true);
  if (call->region_count > index) call->regions[index].written = true;
  ffn_check_dtype(call, "out", out->dtype, expected);
  ffn_check_shape(call, "out", out, rows, columns);
  if (out->rows > 1 && llabs(operand.row_stride) < out->columns)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "out: expected a row stride of at least %" PRId64 ", so that rows do not overlap, got %" PRId64,
                  out->columns, out->row_stride);
  return operand.row_stride;
}

void ffn_set_output(ffn_call *call, ffn_product *product, const ffn_matrix *out, ffn_dtype expected) {
  product->out = out->data;
  product->out_dtype = out->dtype;
  product->out_stride = ffn_check_output(call, out, product->m, product->n, expected);
}

static float positive_or(ffn_call *call, const char *field, float value, float fallback) {
  if (!(value >= 0))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "activation.%s: expected a positive number, got %g", field, value);
  return value == 0 ? fallback : value;
}

ffn_gate ffn_check_gate(ffn_call *call, const ffn_activation *activation, ffn_rounding rounding) {
  const bool oai = activation->function == FFN_SWIGLU_OAI;
  ffn_gate gate = {
      .function = oai ? FFN_SILU : activation->function,
      .alpha = positive_or(call, "alpha", activation->alpha, oai ? 1.702F : 1),
      .gate_limit = positive_or(call, "gate_limit", activation->gate_limit, oai ? 7 : INFINITY),
      .activated_limit = positive_or(call, "activated_limit", activation->activated_limit, INFINITY),
      .up_limit = positive_or(call, "up_limit", activation->up_limit, oai ? 7 : INFINITY),
      .up_offset = oai && activation->up_offset == 0 ? 1 : activation->up_offset,
      .stepwise = rounding == FFN_ROUND_STEPWISE,
  };
  gate.plain = !gate.stepwise && gate.alpha == 1 && gate.up_offset == 0 && isinf(gate.gate_limit) &&
               isinf(gate.activated_limit) && isinf(gate.up_limit);

  if (gate.function < FFN_SILU || gate.function > FFN_RELU)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "activation.function: expected FFN_SILU to FFN_SWIGLU_OAI, got %d",
                  gate.function);
  if (isinf(gate.alpha) || (gate.function != FFN_SILU && gate.alpha != 1))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "activation.alpha: expected a finite number, and only with silu, got %g",
                  gate.alpha);
  if (!isfinite(gate.up_offset))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "activation.up_offset: expected a finite number, got %g", gate.up_offset);
  if (rounding != FFN_ROUND_ONCE && rounding != FFN_ROUND_STEPWISE)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "rounding: expected FFN_ROUND_ONCE or FFN_ROUND_STEPWISE, got %d",
                  rounding);
  return gate;
}

ffn_product *ffn_add_gated_product(ffn_call *call, const ffn_gated_linear_args *args) {
  ffn_product *product = ffn_add_product_of(call, &args->x);
  ffn_set_weight(call, product, 0, "gate", args->gate, "the columns of x");
  ffn_set_weight(call, product, 1, "up", args->up, "gate");
  ffn_set_bias(call, product, 0, "gate_bias", args->gate_bias);
  ffn_set_bias(call, product, 1, "up_bias", args->up_bias);
  product->gate = ffn_check_gate(call, &args->activation, args->rounding);
  return product;
}
