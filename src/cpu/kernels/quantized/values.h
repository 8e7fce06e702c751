// Turns units back into weights in their natural order, for the kernels that multiply floats by many tokens.
#pragma once

#include "cpu/kernels/quantized/unit.h"

// Stores 16 columns of each quad's row, from `column` on. values[i] has the four from column + 4i.
typedef void value_store(char *const rows[QUADS], int64_t column, const vec values[4]);

// Of one half of each lane's columns.
FFN_INLINE void store_values(ffn_codes kind, const ffn_unpacking *u, const unit *weights, int half, value_store *store,
                             char *const rows[QUADS], int64_t column) {
  const int own = u->fine ? half : 0;
  const vec centres = u->has_zeros ? floats_of(weights->zero[own] & 255) : vec_splat((float)u->centre);
  const vec minimums = u->has_minimum ? -weights->offset[own] : vec_splat(-0.0F);
  // Byte b of lane i is to be column 4b + i.
  const words order = u->alternates ? quad_of(0x0a080200, 0x0e0c0604, 0x0b090301, 0x0f0d0705)
                                    : lane_numbers() * 0x01010101U + 0x0c080400U;
  words lanes[4];
  UNROLL
  for (int v = 0; v < 4; v++) lanes[v] = weights->codes[4 * half + v];
  quad_transpose(lanes);
  UNROLL
  for (uint32_t j = 0; j < 4; j++) {
    const vec scale = quad_spread(weights->scale[own], j);
    vec values[4];
    widen_codes(kind, quad_shuffle(lanes[j], order), values);
    UNROLL
    for (int b = 0; b < 4; b++) {
      if (kind == FFN_WIDE_CODES)
        values[b] = vec_fma(values[b] - quad_spread(centres, j), scale, quad_spread(minimums, j));
      else
        values[b] *= scale;
    }
    store(rows, column + 32 * (int64_t)j + 16 * (int64_t)half, values);
  }
}

FFN_INLINE void store_band_as(ffn_codes kind, const band *b, value_store *store, char *to, int64_t pitch) {
  const ffn_unpacking unpacking = b->unpacking;
  for (int vector = 0; vector < b->vectors; vector++) {
    char *rows[QUADS];
    UNROLL
    for (int q = 0; q < QUADS; q++)
      rows[q] = to + ffn_min(q * b->vectors + vector, b->last_row - b->corner.row) * pitch;
    const unit *weights = b->units + vector;
    for (int64_t column = 0; column < b->columns; column += UNIT, weights += BAND_VECTORS)
      for (int half = 0; half < 2; half++) store_values(kind, &unpacking, weights, half, store, rows, column);
  }
}

// Unpacks up to LANES rows and stores their whole units, `pitch` bytes apart.
FFN_INLINE void decode_rows(const ffn_cpu_block *block, ffn_cpu_area area, value_store *store, char *to,
                            int64_t pitch) {
  band b;
  begin_band(&b, block);
  move_band(&b, block, area, (int)ffn_ceil_div(area.rows, QUADS), 1);
  b.rows_to_next = area.rows;
  b.streams = false;
  SIMD(ffn_cpu_unpack)(&b);
  if (b.unpacking.codes == FFN_E4M3_CODES)
    store_band_as(FFN_E4M3_CODES, &b, store, to, pitch);
  else if (b.unpacking.codes == FFN_NF4_CODES)
    store_band_as(FFN_NF4_CODES, &b, store, to, pitch);
  else
    store_band_as(FFN_WIDE_CODES, &b, store, to, pitch);
}
