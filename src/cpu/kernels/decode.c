// Turns weights into floats.
#include "cpu/kernels/operand.h"
#include "cpu/plain.h"

void SIMD(ffn_cpu_decode)(const ffn_weight_view *weight, ffn_place corner, int64_t rows, int64_t columns, float *to,
                          int64_t to_stride) {
  ffn_cpu_decode_plainly(weight, corner, rows, columns, to, to_stride);
  for (int64_t row = 0; row < rows; row++)
    memset(to + row * to_stride + columns, 0, (size_t)(ffn_round_up(columns, LANES) - columns) * sizeof(float));
}
