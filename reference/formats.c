#include "reference/formats.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "reference/gguf.h"

static const float NF4_LEVELS[16] = {-1.0F,         -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
                                     -0.091050036F, 0.0F,        0.0795803F,   0.1609302F,  0.2461123F,   0.33791524F,
                                     0.44070983F,   0.562617F,   0.72295684F,  1.0F};

// Which nibble of an AWQ word holds each of its eight rows.
static const int AWQ_NIBBLES[8] = {0, 4, 1, 5, 2, 6, 3, 7};

static uint32_t word_at(const uint8_t *bytes) {
  uint32_t word = 0;
  memcpy(&word, bytes, sizeof word);
  return word;
}

static int nibble(uint32_t word, int64_t index) { return (int)(word >> 4 * index & 15); }
static int byte_of(uint32_t word, int64_t index) { return (int)(word >> 8 * index & 255); }

static const uint8_t *element_at(const ffn_array *array, int64_t expert, int64_t row, int64_t column) {
  const int64_t index = expert * array->expert_stride + row * array->row_stride + column * array->column_stride;
  return (const uint8_t *)array->data + index * element_bytes(array->dtype);
}

static int64_t index_at(const ffn_array *array, int64_t expert, int64_t column, int64_t limit) {
  const int64_t index = *(const int32_t *)element_at(array, expert, 0, column);
  return index < 0 ? 0 : index < limit ? index : limit - 1;
}

static const uint8_t *pack_at(const ffn_weight *w, int64_t expert, int64_t row, int64_t column) {
  return (const uint8_t *)w->data + expert * w->expert_stride + row * w->row_stride + column * w->column_stride;
}

// q, in the units of its zero point.
static double code_at(const ffn_weight *w, int64_t expert, int64_t n, int64_t k) {
  switch (w->dtype) {
    case FFN_INT4:
    case FFN_GPTQ:
    case FFN_GPTQ_V2: return nibble(word_at(pack_at(w, expert, n, k / 8)), k % 8);
    case FFN_AWQ: return nibble(word_at(pack_at(w, expert, n / 8, k)), AWQ_NIBBLES[n % 8]);
    case FFN_INT8: return *(const int8_t *)pack_at(w, expert, n, k);
    case FFN_INT8_PACKED: return byte_of(word_at(pack_at(w, expert, n, k / 4)), k % 4) - 128;
    case FFN_FP8: return e4m3_value(*pack_at(w, expert, n, k));
    case FFN_MXFP4:
    case FFN_NVFP4: return e2m1_value(nibble(*pack_at(w, expert, n, k / 2), k % 2));
    case FFN_NF4: return NF4_LEVELS[nibble(*pack_at(w, expert, n, k / 2), k % 2 ? 0 : 1)];
    default: abort();
  }
}

static int zero_at(const ffn_weight *w, int64_t expert, int64_t n, int64_t group) {
  if (!w->zeros.dtype) return w->dtype == FFN_INT4 ? 8 : 0;
  if (w->zeros.dtype == FFN_INT8) return *(const int8_t *)element_at(&w->zeros, expert, n / w->block_rows, group);
  if (w->dtype == FFN_INT8 || w->dtype == FFN_INT8_PACKED)
    return element_at(&w->zeros, expert, n / 4, group)[n % 4] - 128;
  const uint32_t word = word_at(element_at(&w->zeros, expert, n / 8, group));
  return nibble(w->dtype == FFN_GPTQ ? word + 0x11111111 : word, w->dtype == FFN_AWQ ? AWQ_NIBBLES[n % 8] : n % 8);
}

static double scale_at(const ffn_weight *w, int64_t expert, int64_t n, int64_t group) {
  const uint8_t *scale = element_at(&w->scales, expert, n / w->block_rows, group);
  // MXFP4's owners read 255 as 2^128, and FP8's as NaN.
  if (w->scales.dtype == FFN_E8M0) return *scale == 255 && w->dtype == FFN_FP8 ? NAN : ldexp(1, *scale - 127);
  if (w->scales.dtype != FFN_FP8) return read_element(w->scales.dtype, scale, 0);
  const double factor = w->tensor_scale.dtype ? *(const float *)element_at(&w->tensor_scale, expert, 0, 0) : 1;
  return round_to(FFN_FLOAT32, e4m3_value(*scale) * factor);
}

void reference_decode_row(const ffn_weight *weight, int64_t expert, int64_t row, decoded *out) {
  const int64_t n = weight->first_row + row * weight->row_step;
  if (!weight->scales.dtype) {
    ffn_pack block;
    ffn_dtype_name(weight->dtype, &block);
    for (int64_t i = 0; i < weight->columns / block.columns; i++)
      reference_decode_gguf(weight->dtype, pack_at(weight, expert, n, i), out + i * block.columns);
    return;
  }
  const int64_t run = weight->order.dtype ? 1 : weight->block_columns;  // of columns in one group
  for (int64_t first = 0; first < weight->columns; first += run) {
    const int64_t group = weight->order.dtype ? index_at(&weight->order, expert, first, weight->groups) : first / run;
    const double scale = scale_at(weight, expert, n, group), zero = zero_at(weight, expert, n, group);
    for (int64_t k = first; k < first + run && k < weight->columns; k++)
      out[k] = scaled_code(scale, code_at(weight, expert, n, k), zero, 0);
  }
}

int64_t reference_logical_column(const ffn_weight *weight, int64_t expert, int64_t stored) {
  return weight->permutation.dtype ? index_at(&weight->permutation, expert, stored, weight->columns) : stored;
}
