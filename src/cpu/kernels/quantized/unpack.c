// Runs a format's unpacker over a band.
#include "cpu/kernels/quantized/unpackers.h"

enum { MOST_UNIT_BYTES = 4 * 34 };  // of one row, in a format whose rows can end within a unit

FFN_INLINE void unpack_step(ffn_format format, quad_rows rows, int64_t at, unit *out) {
#define UNPACK_IF(NAME, name, ...) \
  if (format.code == FFN_FORMAT_##NAME) unpack_##name(rows, at, out);
  FFN_UNPACKERS(UNPACK_IF)
}

FFN_INLINE void unpack_as(ffn_format format, const band *b) {
  const ffn_weight_view *weight = b->weight;
  const ffn_pack pack = ffn_row_of(format).pack;
  const int64_t step = ffn_max(pack.columns, UNIT), step_bytes = step / pack.columns * pack.bytes;
  const int64_t whole_bytes = b->columns / step * step_bytes;
  const int64_t bytes = ffn_ceil_div(b->columns, pack.columns) * pack.bytes;
  const int64_t ahead = b->rows * weight->row_step * weight->row_stride;
  const uint8_t *corner = (const uint8_t *)weight->data + b->corner.expert * weight->expert_stride +
                          b->corner.column / pack.columns * pack.bytes;

  for (int vector = 0; vector < b->vectors; vector++) {
    const uint8_t *rows[QUADS];
    UNROLL
    for (int q = 0; q < QUADS; q++) rows[q] = corner + stored_row_in_band(b, vector, q) * weight->row_stride;
    unit *out = b->units + vector;
    uint8_t padded[QUADS][MOST_UNIT_BYTES];
    for (int64_t at = 0, end = bytes; at < end; at += step_bytes, out += step / UNIT * BAND_VECTORS) {
      UNROLL
      for (int q = 0; q < QUADS; q++) {
        UNROLL
        for (int64_t line = 0; line < step_bytes; line += CACHE_LINE) prefetch_to_l2(rows[q] + ahead + at + line);
      }
      if (step == UNIT && __builtin_expect(at == whole_bytes, false)) {  // a last, partial unit is read from a copy
        memset(padded, 0, sizeof padded);
        UNROLL
        for (int q = 0; q < QUADS; q++) rows[q] = memcpy(padded[q], rows[q] + at, (size_t)(end - at));
        at = end = 0;
      }
      unpack_step(format, rows, at, out);
    }
  }
}

void SIMD(ffn_cpu_unpack)(const band *b) {
#define UNPACK_CASE(NAME, ...) \
  case FFN_FORMAT_##NAME: unpack_as(ffn_format_of(FFN_##NAME), b); break;
  switch (b->weight->format.code) {
    FFN_UNPACKERS(UNPACK_CASE)
    default: __builtin_unreachable();
  }
  if (b->weight->scales.data) SIMD(ffn_cpu_unpack_scales)(b);
}
