// Lays out quantised weights, and describes them to the library and the reference.
#include "harness/quantized.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static int64_t stored_rows(const weight_spec *w, int64_t rows) {
  return rows ? w->first_row + (rows - 1) * w->row_step + 1 : 0;
}

static int64_t usual_block_columns(ffn_dtype format) {
  return format == FFN_MXFP4 ? 32 : format == FFN_NVFP4 ? 16 : format == FFN_NF4 ? 64 : 128;
}

static ffn_dtype scale_dtype_of(const weight_spec *w) {
  if (w->format == FFN_MXFP4) return FFN_E8M0;
  if (w->format == FFN_NVFP4) return FFN_FP8;
  if (w->scale_dtype && (w->scale_dtype != FFN_E8M0 || w->format == FFN_FP8)) return w->scale_dtype;
  if (w->format == FFN_FP8 || w->format == FFN_NF4) return FFN_FLOAT32;
  return is_stored_transposed(w->format) ? FFN_FLOAT16 : FFN_BFLOAT16;
}

weight_spec quantized_defaults(weight_spec spec, int64_t rows, int64_t columns) {
  if (!spec.row_step) spec.row_step = 1;
  if (!has_scales_apart(spec.format))
    return (weight_spec){
        .format = spec.format, .permutation = spec.permutation, .first_row = spec.first_row, .row_step = spec.row_step};

  spec.scale_dtype = scale_dtype_of(&spec);
  spec.has_tensor_scale &= spec.format == FFN_NVFP4;
  if (!takes_zeros(spec.format))
    spec.zeros_dtype = 0;
  else if (is_stored_transposed(spec.format) || (spec.zeros_dtype && !has_byte_codes(spec.format)))
    spec.zeros_dtype = FFN_INT32;

  if (!spec.block_rows) spec.block_rows = spec.format == FFN_FP8 && !spec.block_columns ? 128 : 1;
  if (spec.zeros_dtype && !(spec.zeros_dtype == FFN_INT8 && spec.block_rows == WHOLE)) spec.block_rows = 1;
  if (spec.block_rows == WHOLE) spec.block_rows = rows ? stored_rows(&spec, rows) : 1;
  if (!spec.block_columns) spec.block_columns = usual_block_columns(spec.format);
  if (spec.block_columns == WHOLE) spec.block_columns = columns ? columns : 1;
  return spec;
}

static bool is_transposed(const problem_spec *s, ffn_dtype format) {
  return is_stored_transposed(format) != (s->layout == LAYOUT_TRANSPOSED || s->layout == LAYOUT_TRANSPOSED_INTERLEAVED);
}

static void add_part(problem *p, ffn_device device, role which, weight_part array, ffn_dtype dtype, int64_t rows,
                     int64_t columns) {
  const problem_spec *s = &p->spec;
  const tensor *weight = &p->tensors[which];
  ffn_pack pack = {.bytes = (int32_t)element_bytes(dtype)};
  if (array == DATA) ffn_dtype_name(dtype, &pack);
  const bool is_list = array >= TENSOR_SCALE;  // which must be dense
  const int64_t unit = array == DATA ? 1 : pack.bytes, gap = s->padding * unit, margin = s->misalignment * unit;

  part_layout a = {which, dtype, pack.bytes, .offset = margin, .rows = rows, .columns = columns};
  if (!is_list && is_transposed(s, weight->dtype)) {
    a.row_stride = pack.bytes;
    a.column_stride = rows * pack.bytes + gap;
  } else {
    a.column_stride = !is_list && s->layout == LAYOUT_SCATTERED ? 3 * pack.bytes : pack.bytes;
    a.row_stride = columns * a.column_stride + gap;
  }
  const int64_t last = (rows - 1) * a.row_stride + (columns - 1) * a.column_stride;
  a.expert_stride = last + pack.bytes + gap;
  const int64_t last_of_all = (weight->experts - 1) * a.expert_stride + last;
  if (!is_list && s->layout == LAYOUT_REVERSED) {
    a.offset += last_of_all;
    a.expert_stride *= -1, a.row_stride *= -1, a.column_stride *= -1;
  }
  // A CPU's buffer is aligned at its end, so only a margin there misaligns the data.
  const int64_t bytes = margin + last_of_all + pack.bytes + (array == DATA ? margin : 0);
  const bool is_empty = weight->rows == 0 || weight->columns == 0;
  p->quantized[which].parts[array] = is_empty ? (part_layout){which, dtype, .element_bytes = pack.bytes} : a;
  p->quantized[which].buffers[array] = buffer_new(device, is_empty ? 0 : (size_t)bytes);
}

static void add_scales(problem *p, ffn_device device, role which, int64_t rows, int64_t columns) {
  const weight_spec *w = &p->quantized[which].spec;
  const int64_t groups = ceil_div(columns, w->block_columns);
  const int64_t rows_of_a_zero = w->zeros_dtype == FFN_INT8 ? w->block_rows : has_byte_codes(w->format) ? 4 : 8;
  add_part(p, device, which, SCALES, w->scale_dtype, ceil_div(rows, w->block_rows), groups);
  if (w->zeros_dtype) add_part(p, device, which, ZEROS, w->zeros_dtype, ceil_div(rows, rows_of_a_zero), groups);
  if (w->has_tensor_scale) add_part(p, device, which, TENSOR_SCALE, FFN_FLOAT32, 1, 1);
  if (w->has_order) add_part(p, device, which, ORDER, FFN_INT32, 1, columns);
}

void quantized_add(problem *p, ffn_device device, role which, int64_t rows, int64_t columns) {
  const bool has_experts = problem_has_experts(&p->spec);
  const weight_spec w = p->quantized[which].spec = quantized_defaults(p->spec.quantized[which - GATE], rows, columns);
  p->tensors[which] =
      (tensor){which, w.format, .rows = rows, .columns = columns, .experts = has_experts ? p->spec.experts : 1};
  ffn_pack pack;
  ffn_dtype_name(w.format, &pack);
  rows = stored_rows(&w, rows);
  add_part(p, device, which, DATA, w.format, ceil_div(rows, pack.rows), ceil_div(columns, pack.columns));
  if (has_scales_apart(w.format)) add_scales(p, device, which, rows, columns);
  if (w.permutation == PERMUTED_BY_GATES_ARRAY && which == UP)
    p->quantized[UP].parts[PERMUTATION] = p->quantized[GATE].parts[PERMUTATION];
  else if (w.permutation)
    add_part(p, device, which, PERMUTATION, FFN_INT32, 1, columns);
}

void quantized_split_gate(problem *p, bool interleaved) {
  quantized_weight *gate = &p->quantized[GATE], *up = &p->quantized[UP];
  const int64_t distance = gate->spec.row_step * (interleaved ? 1 : p->spec.n);
  p->tensors[GATE].rows = p->spec.n;
  p->tensors[UP] = p->tensors[GATE];
  gate->spec.row_step *= interleaved ? 2 : 1;
  up->spec = gate->spec;
  up->spec.first_row += distance;
  memcpy(up->parts, gate->parts, sizeof up->parts);
}

void quantized_upload(const problem *p, role which) {
  for (weight_part array = DATA; array < PART_COUNT; array++) buffer_upload(&p->quantized[which].buffers[array]);
}

uint8_t *quantized_element(const problem *p, role which, weight_part array, int64_t expert, int64_t row,
                           int64_t column) {
  const part_layout *a = &p->quantized[which].parts[array];
  const int64_t offset = a->offset + expert * a->expert_stride + row * a->row_stride + column * a->column_stride;
  return (uint8_t *)p->quantized[a->home].buffers[array].host + offset;
}

static ffn_array describe_part(const problem *p, role which, weight_part array, bool on_host, bool with_strides) {
  const part_layout *a = &p->quantized[which].parts[array];
  if (a->rows == 0) return (ffn_array){.dtype = a->dtype};
  const buffer *home = &p->quantized[a->home].buffers[array];
  const char *data = (on_host ? home->host : home->data) + a->offset;
  if (!with_strides) return (ffn_array){.data = data, .dtype = a->dtype};
  const int64_t unit = array == DATA ? 1 : a->element_bytes;
  return (ffn_array){data, a->dtype, 0, a->expert_stride / unit, a->row_stride / unit, a->column_stride / unit};
}

static ffn_weight describe(const problem *p, role which, bool on_host, bool with_strides) {
  const tensor *t = &p->tensors[which];
  const weight_spec *spec = &p->quantized[which].spec;
  const ffn_array data = describe_part(p, which, DATA, on_host, with_strides);
  ffn_weight w = ffn_packed_weight(data.data, t->dtype, t->experts, t->rows, t->columns);
  w.expert_stride = data.expert_stride;
  w.row_stride = data.row_stride;
  w.column_stride = data.column_stride;
  w.scales = describe_part(p, which, SCALES, on_host, with_strides);
  w.zeros = describe_part(p, which, ZEROS, on_host, with_strides);
  w.tensor_scale = describe_part(p, which, TENSOR_SCALE, on_host, with_strides);
  w.order = describe_part(p, which, ORDER, on_host, with_strides);
  w.permutation = describe_part(p, which, PERMUTATION, on_host, with_strides);
  w.block_rows = spec->block_rows;
  w.block_columns = spec->has_order ? 0 : spec->block_columns;
  w.groups = spec->has_order ? ceil_div(t->columns, spec->block_columns) : 0;
  w.first_row = spec->first_row;
  w.row_step = spec->row_step;
  return w;
}

ffn_weight quantized_for_library(const problem *p, role which) {
  const weight_spec *w = &p->quantized[which].spec;
  const bool is_whole_weight = w->first_row == 0 && w->row_step == 1;
  return describe(p, which, false, p->spec.layout != LAYOUT_SEPARATE || p->spec.padding || !is_whole_weight);
}

ffn_weight quantized_for_reference(const problem *p, role which) { return describe(p, which, true, true); }

double quantized_bytes(const problem *p, role which) {
  double bytes = 0;
  for (const part_layout *a = p->quantized[which].parts; a < p->quantized[which].parts + PART_COUNT; a++)
    bytes += (double)(a->rows * a->columns * a->element_bytes);
  const bool is_split = which != DOWN && p->tensors[UP].home == GATE;
  return is_split ? bytes / 2 : bytes;
}

void quantized_describe(const problem_spec *spec, char *text, size_t size) {
  static const char *const names[] = {"gate", "up", "down"};
  const int count = problem_has_down(spec) ? 3 : spec->op == OP_GATED_LINEAR ? 2 : 1;
  for (int i = 0; i < count; i++) {
    const weight_spec *w = &spec->quantized[i];
    if (!w->format) continue;
    snprintf(
        text + strlen(text), size - strlen(text),
        "\n  %s: %s scales=%d zeros=%d block=%" PRId64 "x%" PRId64
        " order=%d tensor_scale=%d permutation=%d first_row=%" PRId64 " row_step=%" PRId64 " codes=%d x_rounding=%d",
        names[i], ffn_dtype_name(w->format, NULL), w->scale_dtype, w->zeros_dtype, w->block_rows, w->block_columns,
        w->has_order, w->has_tensor_scale, w->permutation, w->first_row, w->row_step, spec->codes, spec->x_rounding);
  }
}
