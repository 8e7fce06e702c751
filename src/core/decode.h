// One element of a quantised weight, in plain C for either device. With this alone a format is right everywhere.
#pragma once

#include "core/weight.h"
#include "formats/floats.h"
#include "formats/gguf.h"
#include "formats/integers.h"

FFN_INLINE const uint8_t *ffn_array_element(const ffn_array *array, int32_t expert, int64_t row, int64_t column) {
  const int64_t index = expert * array->expert_stride + row * array->row_stride + column * array->column_stride;
  return (const uint8_t *)array->data + index * ffn_element_bytes(array->dtype);
}

FFN_INLINE float ffn_tensor_scale(const ffn_weight_view *weight, int32_t expert) {
  const ffn_list *list = &weight->tensor_scale;
  return list->data ? ((const float *)list->data)[expert * list->expert_stride] : 1;
}

// What the format's decoder is to be multiplied by.
FFN_INLINE float ffn_scale_at(const ffn_weight_view *weight, int32_t expert, int64_t stored_row, int64_t group) {
  const int64_t row = weight->block_rows == 1 ? stored_row : stored_row / weight->block_rows;
  const uint8_t *scale = ffn_array_element(&weight->scales, expert, row, group);
  switch (weight->scales.dtype) {
    case FFN_FLOAT32: return *(const float *)scale;
    case FFN_FLOAT16: return ffn_widen_float16(*(const uint16_t *)scale);
    case FFN_BFLOAT16: return ffn_float_of_bits((uint32_t)(*(const uint16_t *)scale) << 16);
    case FFN_FP8: return ffn_widen_e4m3(*scale) * ffn_tensor_scale(weight, expert) * 0.5F;
    default:
      if (weight->format.code == FFN_FORMAT_MXFP4) return ffn_half_of_e8m0(*scale);
      return *scale == 255 ? ffn_float_of_bits(0x7fc00000) : 2 * ffn_half_of_e8m0(*scale);
  }
}

// How many rows' zero points share an element of their array.
FFN_INLINE int ffn_zeros_in_an_element(ffn_format format, ffn_dtype zeros_dtype) {
  if (zeros_dtype == FFN_INT8) return 1;
  return format.code == FFN_FORMAT_INT8 || format.code == FFN_FORMAT_INT8_PACKED ? 4 : 8;
}

// What is to be taken from the format's decoder.
FFN_INLINE float ffn_zero_at(const ffn_weight_view *weight, int32_t expert, int64_t stored_row, int64_t group) {
  const ffn_array *zeros = &weight->zeros;
  if (!zeros->data) return 0;
  const int sharing = ffn_zeros_in_an_element(weight->format, zeros->dtype);
  if (sharing == 1) return ffn_decode_int8(ffn_array_element(zeros, expert, stored_row, group), 0);
  if (sharing == 4)
    return ffn_decode_int8_packed(ffn_array_element(zeros, expert, stored_row / 4, group), (int)(stored_row % 4));

  const uint8_t *word = ffn_array_element(zeros, expert, stored_row / 8, group);
  const int i = (int)(stored_row % 8);
  if (weight->format.code == FFN_FORMAT_GPTQ) return ffn_decode_gptq_zero(word, i);
  return weight->format.code == FFN_FORMAT_AWQ ? ffn_decode_awq(word, i) : ffn_decode_int4(word, i);
}

// The column of the scales that a stored column takes.
FFN_INLINE int64_t ffn_group_at(const ffn_weight_view *weight, int32_t expert, int64_t column) {
  if (weight->order.data) return ffn_listed_index(&weight->order, expert, column, weight->groups);
  return column / weight->block_columns;
}

// What the format's decoder gives. `format` is the weight's, and may be passed as a constant.
FFN_INLINE float ffn_code_at(ffn_format format, const ffn_weight_view *weight, int32_t expert, int64_t stored_row,
                             int64_t column) {
  const uint8_t *data = (const uint8_t *)weight->data + expert * weight->expert_stride;
#define FFN_DECODE_CASE(NAME, name, rows, columns, ...)                                        \
  case FFN_FORMAT_##NAME:                                                                      \
    data += stored_row / (rows)*weight->row_stride + column / (columns)*weight->column_stride; \
    return ffn_decode_##name(data, (int)((uint64_t)stored_row % (rows) + (uint64_t)column % (columns)));
  switch (format.code) {
    FFN_QUANTIZED_FORMATS(FFN_DECODE_CASE)
    default: __builtin_unreachable();
  }
}

FFN_INLINE float ffn_quantized_value(const ffn_weight_view *weight, ffn_place at) {
  const int64_t row = ffn_stored_row(weight, at.row);
  const float code = ffn_code_at(weight->format, weight, at.expert, row, at.column);
  if (!weight->scales.data) return code;
  const int64_t group = ffn_group_at(weight, at.expert, at.column);
  return (code - ffn_zero_at(weight, at.expert, row, group)) * ffn_scale_at(weight, at.expert, row, group);
}
