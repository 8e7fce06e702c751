#include "cpu/plain.h"

#include "core/decode.h"

FFN_INLINE void decode_codes(ffn_format format, const ffn_weight_view *weight, ffn_place at, int64_t columns,
                             float *restrict to) {
  for (int64_t i = 0; i < columns; i++) to[i] = ffn_code_at(format, weight, at.expert, at.row, at.column + i);
}

// A scale is looked up once for each run of columns that share it.
static void apply_scales(const ffn_weight_view *weight, ffn_place at, int64_t columns, float *restrict to) {
  for (int64_t i = 0; i < columns;) {
    const int64_t group = ffn_group_at(weight, at.expert, at.column + i);
    const int64_t end = weight->order.data ? i + 1 : ffn_min((group + 1) * weight->block_columns - at.column, columns);
    const float zero = ffn_zero_at(weight, at.expert, at.row, group);
    const float scale = ffn_scale_at(weight, at.expert, at.row, group);
    for (; i < end; i++) to[i] = (to[i] - zero) * scale;
  }
}

void ffn_cpu_decode_plainly(const ffn_weight_view *weight, ffn_place corner, int64_t rows, int64_t columns, float *to,
                            int64_t to_stride) {
  for (int64_t row = 0; row < rows; row++, to += to_stride) {
    const ffn_place stored = {corner.expert, ffn_stored_row(weight, corner.row + row), corner.column};
#define DECODE_IF(NAME, ...) \
  if (weight->format.code == FFN_FORMAT_##NAME) decode_codes(ffn_format_of(FFN_##NAME), weight, stored, columns, to);
    FFN_QUANTIZED_FORMATS(DECODE_IF)
    if (weight->scales.data) apply_scales(weight, stored, columns, to);
  }
}
