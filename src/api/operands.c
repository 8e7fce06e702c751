#include "api/operands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SHAPE "[%" PRId64 ", %" PRId64 "]"

static const char *dtype_name(ffn_dtype dtype) { return ffn_dtype_name(dtype, NULL); }
static bool is_index_dtype(ffn_dtype dtype) { return dtype == FFN_INT32 || dtype == FFN_INT64; }

void ffn_refuse_dtype(ffn_call *call, const char *name, const char *expected, ffn_dtype dtype) {
  if (dtype_name(dtype))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected dtype %s, got %s", name, expected, dtype_name(dtype));
  ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected dtype %s, got the value %d", name, expected, dtype);
}

void ffn_check_dtype(ffn_call *call, const char *name, ffn_dtype dtype, ffn_dtype expected) {
  if (call->status) return;
  if (!ffn_is_format(dtype) || !ffn_native_dtype(ffn_format_of(dtype)))
    ffn_refuse_dtype(call, name, "float32, float16 or bfloat16", dtype);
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

void ffn_check_flag(ffn_call *call, const char *name, int64_t flag) {
  if (flag != 0 && flag != 1)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected 0 or 1, got %" PRId64, name, flag);
}

void ffn_check_range(ffn_call *call, const char *name, const char *what, int64_t value, int64_t low, int64_t high) {
  if (value != low && low == high)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected %" PRId64 "%s, got %" PRId64, name, low, what, value);
  if (value < low || value > high)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected %" PRId64 " to %" PRId64 "%s, got %" PRId64, name, low,
                  high, what, value);
}

bool ffn_is_unset(float factor) {
  uint32_t bits = 0;
  memcpy(&bits, &factor, sizeof bits);
  return bits == 0;
}

float ffn_read_factor(ffn_call *call, const char *name, float factor, float usual) {
  if (!isfinite(factor))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected a finite number, got %g", name, factor);
  return ffn_is_unset(factor) ? usual : factor;
}

void ffn_check_scale(ffn_call *call, float scale) {
  ffn_read_factor(call, "scale", scale, 0);
  if (ffn_is_unset(scale)) call->unset_factor = "scale";
}

bool ffn_same_matrix(const ffn_matrix *a, const ffn_matrix *b) {
  const bool same_shape = a->rows == b->rows && a->columns == b->columns;
  return a->data == b->data && a->dtype == b->dtype && same_shape && (a->rows < 2 || a->row_stride == b->row_stride);
}

bool ffn_is_given(const ffn_matrix *matrix) {
  return matrix->data || matrix->dtype || matrix->rows || matrix->columns || matrix->reserved;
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
  if (call->status || region.cover.runs == 0) return (ffn_operand){NULL, 0, 1};
  if (is_used) ffn_call_add_region(call, &region);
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

ffn_indices ffn_check_indices(ffn_call *call, const char *name, const ffn_matrix *matrix) {
  ffn_check_reserved(call, name, matrix->reserved);
  if (!is_index_dtype(matrix->dtype)) ffn_refuse_dtype(call, name, "int32 or int64", matrix->dtype);
  const ffn_operand operand = check_layout(call, name, matrix->dtype, matrix->rows, matrix->columns,
                                           (ffn_operand){matrix->data, matrix->row_stride, 1}, true);
  return (ffn_indices){operand.data, matrix->dtype, operand.row_stride};
}

void ffn_check_expert_count(ffn_call *call, const char *name, const ffn_weight *weight, int32_t experts) {
  if ((weight->experts ? weight->experts : 1) != (experts ? experts : 1))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected %d expert%s, got %" PRId64, name, experts ? experts : 1,
                  experts > 1 ? "s" : "", weight->experts);
}

static bool has_quantized_fields(const ffn_weight *w) {
  return w->scales.dtype | w->zeros.dtype | w->tensor_scale.dtype | w->order.dtype | w->permutation.dtype ||
         w->scales.data || w->first_row || w->row_step;
}

ffn_weight_view ffn_check_native_weight(ffn_call *call, const char *name, const ffn_weight *weight, int32_t experts,
                                        bool is_read) {
  ffn_check_dtype(call, name, weight->dtype, FFN_ANY_DTYPE);
  ffn_check_expert_count(call, name, weight, experts);
  if (has_quantized_fields(weight))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "%s: expected no scales or later fields in a format that is not quantised", name);
  const int index = call->region_count;
  const ffn_operand matrix =
      check_layout(call, name, weight->dtype, weight->rows, weight->columns,
                   (ffn_operand){weight->data, weight->row_stride, weight->column_stride}, is_read);
  const bool repeats = experts > 1 && call->region_count > index;
  if (repeats && !ffn_region_repeat(&call->regions[index], experts, weight->expert_stride))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected at most 2^52 bytes, got %d experts with stride %" PRId64,
                  name, experts, weight->expert_stride);
  return (ffn_weight_view){.format = ffn_format_of(call->status ? FFN_FLOAT32 : weight->dtype),
                           .data = matrix.data,
                           .expert_stride = repeats ? weight->expert_stride : 0,
                           .row_stride = matrix.row_stride,
                           .column_stride = matrix.column_stride};
}

void ffn_copy_weight(ffn_call *call, const char *name, const ffn_weight *given, ffn_weight *copy) {
  ffn_call_read(call, name, given, copy, sizeof *copy, FFN_SIZE_THROUGH(ffn_weight, column_stride));
}

ffn_weight_view ffn_read_native_weight(ffn_call *call, const char *name, const ffn_weight *given, int32_t experts,
                                       ffn_weight *copy) {
  ffn_copy_weight(call, name, given, copy);
  return ffn_check_native_weight(call, name, copy, experts, true);
}

ffn_addend ffn_read_bias(ffn_call *call, const char *name, const ffn_weight *bias, int32_t experts, int64_t length,
                         ffn_dtype expected) {
  ffn_weight copy;
  const ffn_weight_view view = ffn_read_native_weight(call, name, bias, experts, &copy);
  if (copy.dtype != FFN_FLOAT32) ffn_check_dtype(call, name, copy.dtype, expected);
  if (copy.columns != 1)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected 1 column, got %" PRId64, name, copy.columns);
  if (copy.rows != length)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected length %" PRId64 ", got %" PRId64, name, length, copy.rows);
  return (ffn_addend){view.data, view.expert_stride, view.row_stride, copy.dtype};
}

// `index` is where the output's region went, if it has one.
static void mark_output(ffn_call *call, const char *name, const ffn_matrix *out, int index, int64_t rows,
                        int64_t columns) {
  ffn_check_shape(call, name, out, rows, columns);
  if (call->status || call->region_count == index) return;
  call->has_output = call->regions[index].written = true;
  if (rows > 1 && llabs(out->row_stride) < columns)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "%s: expected a row stride of at least %" PRId64 ", so that rows do not overlap, got %" PRId64, name,
                  columns, out->row_stride);
}

int64_t ffn_check_output(ffn_call *call, const char *name, const ffn_matrix *out, int64_t rows, int64_t columns,
                         ffn_dtype expected) {
  const int index = call->region_count;
  const ffn_operand operand = ffn_check_matrix(call, name, out, true);
  ffn_check_dtype(call, name, out->dtype, expected);
  mark_output(call, name, out, index, rows, columns);
  return operand.row_stride;
}

int64_t ffn_check_index_output(ffn_call *call, const char *name, const ffn_matrix *out, int64_t rows, int64_t columns) {
  const int index = call->region_count;
  const ffn_indices indices = ffn_check_indices(call, name, out);
  mark_output(call, name, out, index, rows, columns);
  return indices.row_stride;
}

ffn_addend ffn_read_residual(ffn_call *call, const ffn_matrix *residual, const ffn_matrix *out, int64_t rows,
                             int64_t columns) {
  if (!ffn_is_given(residual)) return (ffn_addend){0};
  // Each element is read just before the same element of out is written, so the two may be one.
  const ffn_operand operand = ffn_check_matrix(call, "residual", residual, !ffn_same_matrix(residual, out));
  ffn_check_shape(call, "residual", residual, rows, columns);
  ffn_check_dtype(call, "out", out->dtype, FFN_ANY_DTYPE);
  if (!call->status && residual->dtype != out->dtype)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "residual: expected the result's dtype, %s, got %s",
                  dtype_name(out->dtype), dtype_name(residual->dtype));
  return (ffn_addend){operand.data, operand.row_stride, 1, residual->dtype};
}
