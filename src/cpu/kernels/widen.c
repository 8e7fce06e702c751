#include "cpu/kernels/operand.h"

#include <stdlib.h>

FFN_INLINE void widen_along_rows(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *to,
                                 int64_t to_stride) {
  const int64_t dense_columns = from.column_stride == 1 ? columns / LANES * LANES : 0;
  for (int64_t row = 0; row < rows; row++, to += to_stride) {
    const void *source = operand_at(dtype, from, row, 0).data;
    int64_t column = 0;

#pragma GCC unroll 4
    for (; column < dense_columns; column += LANES)
      vec_store_floats(to + column, vec_load(dtype, ffn_element(source, dtype, column)));
    for (; column < columns; column += LANES)
      vec_store_floats(to + column, vec_gather(dtype, ffn_element(source, dtype, column * from.column_stride),
                                               from.column_stride, columns - column));
  }
}

// For a source whose columns are dense: reads squares of LANES × LANES and transposes them.
FFN_INLINE void widen_along_columns(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *to,
                                    int64_t to_stride) {
  for (int64_t column = 0; column < columns; column += LANES)
    for (int64_t row = 0; row < rows; row += LANES) {
      const ffn_operand corner = operand_at(dtype, from, row, column);
      float *target = to + row * to_stride + column;
      if (from.row_stride == 1 && row + LANES <= rows && column + LANES <= columns) {
        vec square[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++) square[i] = vec_load(dtype, operand_at(dtype, corner, 0, i).data);
        vec_transpose(square);
        UNROLL
        for (int i = 0; i < LANES; i++) vec_store_floats(target + i * to_stride, square[i]);
      } else {
        vec edge[LANES];
        for (int i = 0; i < LANES; i++)
          edge[i] = column + i < columns
                        ? vec_gather(dtype, operand_at(dtype, corner, 0, i).data, from.row_stride, rows - row)
                        : vec_zero();
        vec_transpose(edge);
        for (int i = 0; i < ffn_min(LANES, rows - row); i++) vec_store_floats(target + i * to_stride, edge[i]);
      }
    }
}

void SIMD(ffn_cpu_widen)(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *to,
                         int64_t to_stride) {
  if (llabs(from.column_stride) <= llabs(from.row_stride))
    WITH_DTYPE(widen_along_rows, dtype, from, rows, columns, to, to_stride);
  else
    WITH_DTYPE(widen_along_columns, dtype, from, rows, columns, to, to_stride);
}
