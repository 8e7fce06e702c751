// Turns quantised weights into floats.
#include "cpu/kernels/operand.h"
#include "cpu/plain.h"

static void decode_plainly(const ffn_cpu_block *block, ffn_cpu_area area, float *to, int64_t to_stride) {
  const ffn_place corner = {block->expert, block->first_row + area.row, area.column};
  const int64_t padding = ffn_round_up(area.columns, LANES) - area.columns;
  ffn_cpu_decode_plainly(block->weight, corner, area.rows, area.columns, to, to_stride);
  for (int64_t row = 0; row < area.rows; row++)
    memset(to + row * to_stride + area.columns, 0, (size_t)padding * sizeof(float));
}

#ifdef QUADS_HEADER
#include "cpu/kernels/quantized/values.h"

static inline void store_floats(char *const rows[QUADS], int64_t column, const vec values[4]) {
  UNROLL
  for (int i = 0; i < 4 * QUADS; i++)
    quad_store((float *)rows[i / 4] + column + i % 4 * 4, (words)values[i % 4], i / 4);
}

void SIMD(ffn_cpu_decode)(const ffn_cpu_block *block, ffn_cpu_area area, float *to, int64_t to_stride) {
  if (!ffn_unpacking_of(block->weight).exists) {
    decode_plainly(block, area, to, to_stride);
    return;
  }
  for (int64_t row = 0; row < area.rows; row += LANES) {
    const ffn_cpu_area part = {area.row + row, area.column, ffn_min(LANES, area.rows - row), area.columns};
    decode_rows(block, part, store_floats, (char *)(to + row * to_stride), to_stride * (int64_t)sizeof(float));
  }
}

#else

void SIMD(ffn_cpu_decode)(const ffn_cpu_block *block, ffn_cpu_area area, float *to, int64_t to_stride) {
  decode_plainly(block, area, to, to_stride);
}

#endif
