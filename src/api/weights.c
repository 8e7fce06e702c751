#include "api/weights.h"

#include <inttypes.h>

#include "core/decode.h"

enum { FIRST_GGUF_DTYPE = 256 };

// A quantised weight that is being checked.
typedef struct {
  ffn_call *call;
  const char *name, *format_name;
  const ffn_weight *weight;
  ffn_format_row format;
  int32_t experts;
  ffn_weight_view view;
} reading;

// How one of its arrays lies. An element of the array serves `sharing` stored rows, or all of them if that is zero.
typedef struct {
  const char *part;
  int64_t sharing, columns;
  int32_t pack_bytes;  // of `data`; the other arrays have a dtype
  uint32_t index_limit;
} extent;

static void refuse(const reading *r, const char *part, const char *expected) {
  ffn_call_fail(r->call, FFN_INVALID_ARGUMENT, "%s%s: expected %s in the format %s", r->name, part, expected,
                r->format_name);
}

static bool is_present(const ffn_array *array) { return array->dtype || array->data; }

// The first and the last row of an array that the weight's rows need.
static int64_t first_needed(const reading *r, extent e) { return e.sharing ? r->view.first_row / e.sharing : 0; }
static int64_t last_needed(const reading *r, extent e) {
  return e.sharing ? ffn_stored_row(&r->view, r->weight->rows - 1) / e.sharing : 0;
}

static void fill_in_strides(const reading *r, ffn_array *array, extent e) {
  if (array->expert_stride || array->row_stride || array->column_stride) return;
  if (e.sharing && (r->view.first_row || r->view.row_step != 1)) {
    refuse(r, e.part, "strides, given first_row or row_step,");
    return;
  }
  const int64_t rows = last_needed(r, e) + 1, unit = e.pack_bytes ? e.pack_bytes : 1;
  const bool transposed = e.sharing && r->format.scaling == FFN_TRANSPOSED_WITH_ZEROS;
  array->row_stride = transposed ? unit : e.columns * unit;
  array->column_stride = transposed ? rows * unit : unit;
  array->expert_stride = rows * e.columns * unit;
}

// Returns the array with its strides filled in, and records the memory that will be read.
static ffn_array check_array(const reading *r, ffn_array array, extent e) {
  if (array.reserved) refuse(r, e.part, "0 in `reserved`");
  if (r->call->status || r->weight->rows == 0 || r->weight->columns == 0) return (ffn_array){0};
  fill_in_strides(r, &array, e);
  if (r->experts <= 1) array.expert_stride = 0;
  if (e.columns == 1) array.column_stride = e.pack_bytes ? e.pack_bytes : 1;
  if (last_needed(r, e) == 0) array.row_stride = 0;

  // Rows before the first must not overflow an address either, but are left out of the region.
  ffn_region region = {.name = r->name, .part = e.part, .data = array.data, .index_limit = e.index_limit};
  const int64_t row_counts[] = {last_needed(r, e) + 1, last_needed(r, e) + 1 - first_needed(r, e)};
  bool fits = true;
  for (int i = 0; i < 2 && fits; i++) {
    if (i == 1 && array.data)
      region.data =
          (const void *)((uintptr_t)array.data + (uintptr_t)(first_needed(r, e) * array.row_stride * region.alignment));
    fits = e.pack_bytes
               ? ffn_region_span_packs(&region, e.pack_bytes, row_counts[i], e.columns, array.row_stride,
                                       array.column_stride)
               : ffn_region_span(&region, array.dtype, row_counts[i], e.columns, array.row_stride, array.column_stride);
  }
  if (fits && (r->experts <= 1 || ffn_region_repeat(&region, r->experts, array.expert_stride)))
    ffn_call_add_region(r->call, &region);
  else
    refuse(r, e.part, "strides that span at most 2^52 bytes");
  return array;
}

// `index_limit` is zero for a list of floats.
static ffn_list check_list(const reading *r, const char *part, const ffn_array *given, int64_t length,
                           int64_t index_limit) {
  if (!is_present(given)) return (ffn_list){0};
  if (given->dtype != (index_limit ? FFN_INT32 : FFN_FLOAT32))
    refuse(r, part, index_limit ? "dtype int32" : "dtype float32");
  const extent e = {.part = part, .columns = length, .index_limit = (uint32_t)ffn_min(index_limit, INT32_MAX)};
  const ffn_array array = check_array(r, *given, e);
  if (array.dtype && array.column_stride != 1) refuse(r, part, "a column stride of 1");
  return (ffn_list){array.data, array.expert_stride};
}

static void check_sizes(const reading *r) {
  const ffn_weight *w = r->weight;
  ffn_check_range(r->call, r->name, " rows", w->rows, 0, FFN_MAX_BYTES);
  ffn_check_range(r->call, r->name, " columns", w->columns, 0, FFN_MAX_BYTES / ffn_max(w->rows, 1));
  ffn_check_range(r->call, r->name, " as first_row", w->first_row, 0, FFN_MAX_BYTES);
  ffn_check_range(r->call, r->name, " as row_step", w->row_step, 0, FFN_MAX_BYTES / ffn_max(w->rows, 1));
  if (r->format.scaling == FFN_SCALES_INSIDE && w->columns % r->format.pack.columns)
    ffn_call_fail(r->call, FFN_INVALID_ARGUMENT, "%s: expected a multiple of %d columns in the format %s, got %" PRId64,
                  r->name, r->format.pack.columns, r->format_name, w->columns);
}

static void check_absent(const reading *r, const char *part, const ffn_array *array) {
  if (is_present(array)) refuse(r, part, "none");
}

static void check_scale_dtype(const reading *r) {
  const ffn_dtype format = r->weight->dtype, dtype = r->weight->scales.dtype;
  const bool is_float = dtype == FFN_FLOAT32 || dtype == FFN_FLOAT16 || dtype == FFN_BFLOAT16;
  if (format == FFN_MXFP4) {
    if (dtype != FFN_E8M0) refuse(r, ".scales", "dtype e8m0");
  } else if (format == FFN_NVFP4) {
    if (dtype != FFN_FP8) refuse(r, ".scales", "dtype fp8");
  } else if (!is_float && !(format == FFN_FP8 && dtype == FFN_E8M0)) {
    refuse(r, ".scales", "dtype float32, float16 or bfloat16");
  }
}

static void check_block(reading *r) {
  const ffn_weight *w = r->weight;
  const int64_t usual_columns = w->dtype == FFN_MXFP4 ? 32 : w->dtype == FFN_NVFP4 ? 16 : 0;
  ffn_check_range(r->call, r->name, " as block_rows", w->block_rows, 0, FFN_MAX_BYTES);
  ffn_check_range(r->call, r->name, " as block_columns", w->block_columns, 0, FFN_MAX_BYTES);
  r->view.block_rows = ffn_max(w->block_rows, 1);
  r->view.block_columns = w->block_columns ? w->block_columns : usual_columns;
  if (is_present(&w->order)) {
    ffn_check_range(r->call, r->name, " as groups, with an order", w->groups, w->columns > 0, INT32_MAX);
    r->view.groups = w->groups;
  } else if (r->view.block_columns <= 0) {
    if (w->columns) refuse(r, ".block_columns", "the columns that one scale covers");
  } else if (!r->call->status) {
    r->view.groups = ffn_ceil_div(w->columns, r->view.block_columns);
  }
}

static void check_zeros(reading *r) {
  const ffn_array *zeros = &r->weight->zeros;
  if (!is_present(zeros)) {
    if (r->format.scaling == FFN_TRANSPOSED_WITH_ZEROS) refuse(r, ".zeros", "zero points");
    return;
  }
  const bool has_bytes = ffn_zeros_in_an_element(r->view.format, FFN_INT32) == 4;
  if (zeros->dtype != FFN_INT32 && !(has_bytes && zeros->dtype == FFN_INT8))
    refuse(r, ".zeros", has_bytes ? "dtype int8 or int32" : "dtype int32");
  // One zero point for the whole weight is as common as one scale.
  const bool one_row = r->view.block_rows > ffn_stored_row(&r->view, r->weight->rows - 1) && zeros->dtype == FFN_INT8;
  if (r->view.block_rows != 1 && !one_row) refuse(r, ".block_rows", "1, or all rows under int8 zero points,");

  const int64_t sharing = one_row ? r->view.block_rows : ffn_zeros_in_an_element(r->view.format, zeros->dtype);
  r->view.zeros = check_array(r, *zeros, (extent){.part = ".zeros", .sharing = sharing, .columns = r->view.groups});
}

static void check_scales(reading *r) {
  const ffn_weight *w = r->weight;
  check_scale_dtype(r);
  check_block(r);
  const extent e = {.part = ".scales", .sharing = r->view.block_rows, .columns = r->view.groups};
  r->view.scales = check_array(r, w->scales, e);
  r->view.order = check_list(r, ".order", &w->order, w->columns, ffn_max(r->view.groups, 1));
}

static void check_quantized(reading *r) {
  const ffn_weight *w = r->weight;
  const ffn_pack pack = r->format.pack;
  check_sizes(r);
  if (r->call->status) return;
  r->view.first_row = w->first_row;
  r->view.row_step = ffn_max(w->row_step, 1);
  const extent e = {
      .part = "", .sharing = pack.rows, .columns = ffn_ceil_div(w->columns, pack.columns), .pack_bytes = pack.bytes};
  const ffn_array data =
      check_array(r, (ffn_array){w->data, w->dtype, 0, w->expert_stride, w->row_stride, w->column_stride}, e);
  r->view.data = data.data;
  r->view.expert_stride = data.expert_stride;
  r->view.row_stride = data.row_stride;
  r->view.column_stride = data.column_stride;

  if (r->format.scaling >= FFN_WITH_SCALES) {
    check_scales(r);
  } else {
    check_absent(r, ".scales", &w->scales);
    check_absent(r, ".order", &w->order);
  }
  if (r->format.scaling >= FFN_WITH_ZEROS)
    check_zeros(r);
  else
    check_absent(r, ".zeros", &w->zeros);
  if (w->dtype != FFN_NVFP4) check_absent(r, ".tensor_scale", &w->tensor_scale);
  r->view.tensor_scale = check_list(r, ".tensor_scale", &w->tensor_scale, 1, 0);
  r->view.permutation = check_list(r, ".permutation", &w->permutation, w->columns, ffn_max(w->columns, 1));
  r->view.permuted = is_present(&w->permutation);
}

static void refuse_format(ffn_call *call, const char *name, ffn_dtype dtype) {
  if (dtype >= FIRST_GGUF_DTYPE && dtype < FFN_DTYPE_LIMIT)
    ffn_call_fail(call, FFN_UNSUPPORTED, "%s: expected a format that ffnkit has, got GGUF's type %d", name,
                  dtype - FIRST_GGUF_DTYPE);
  ffn_refuse_dtype(call, name, "float32, float16, bfloat16 or a quantised format", dtype);
}

ffn_weight_view ffn_read_weight(ffn_call *call, const char *name, const ffn_weight *given, int32_t experts,
                                ffn_weight *copy) {
  ffn_copy_weight(call, name, given, copy);
  if (!ffn_is_format(copy->dtype)) refuse_format(call, name, copy->dtype);
  if (call->status || ffn_native_dtype(ffn_format_of(copy->dtype)))
    return ffn_check_native_weight(call, name, copy, experts, true);

  const ffn_format format = ffn_format_of(copy->dtype);
  reading r = {call, name, ffn_dtype_name(copy->dtype, NULL), copy, ffn_row_of(format), experts, {.format = format}};
  ffn_check_expert_count(call, name, copy, experts);
  check_quantized(&r);
  return r.view;
}
