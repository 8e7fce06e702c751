#include "cpu/kernels/operand.h"

#include <stdlib.h>

// Whatever is not a whole vector has a loop of its own, down the rows, so that short rows make no decisions.
FFN_INLINE void widen_along_rows(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *to,
                                 int64_t to_stride) {
  const int64_t dense_columns = from.column_stride == 1 ? columns / LANES * LANES : 0;
  for (int64_t row = 0; dense_columns && row < rows; row++) {
    const void *source = operand_at(dtype, from, row, 0).data;
    for (int64_t column = 0; column < dense_columns; column += LANES)
      vec_store_floats(to + row * to_stride + column, vec_load(dtype, ffn_element(source, dtype, column)));
  }
  if (from.column_stride == 1) {
    for (int64_t row = 0; dense_columns < columns && row < rows; row++)
      vec_store_floats(
          to + row * to_stride + dense_columns,
          vec_load_masked(dtype, operand_at(dtype, from, row, dense_columns).data, columns - dense_columns));
    return;
  }
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = 0; column < columns; column += LANES)
      vec_store_floats(to + row * to_stride + column, vec_gather(dtype, operand_at(dtype, from, row, column).data,
                                                                 from.column_stride, columns - column));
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
