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
  band b = band_of(block);
  if (!b.unpacking.exists) {
    decode_plainly(block, area, to, to_stride);
    return;
  }
  for (int64_t row = 0; row < area.rows; row += LANES) {
    move_band(&b, block, (ffn_cpu_area){area.row + row, area.column, ffn_min(LANES, area.rows - row), area.columns});
    b.vectors = (int)ffn_ceil_div(b.rows, QUADS);
    decode_band(&b, store_floats, (char *)(to + row * to_stride), to_stride * (int64_t)sizeof(float));
  }
}

#else

void SIMD(ffn_cpu_decode)(const ffn_cpu_block *block, ffn_cpu_area area, float *to, int64_t to_stride) {
  decode_plainly(block, area, to, to_stride);
}

#endif
