// What the two main loops over units share: their way through a block, and the arrangement of x.
//
// A band of LANES rows and CHUNK columns is unpacked, and then meets every token, a tile of them at a time. x is packed
// as [chunk][token][unit], in the order of the codes, and is broadcast to every quad.
#pragma once

#include "cpu/kernels/quantized/unit.h"
#include "cpu/kernels/walk.h"

enum {
  CHUNK = MOST_COLUMNS,
  TILE_TOKENS = REGISTERS / 8,  // so that a tile's sums take half of the registers
  X_SPAN_BYTES = 256 << 10,     // half of a small second-level cache
};

// Where a token's unit that starts at `column` is, among all the units of x.
FFN_INLINE int64_t x_unit_index(int64_t tokens, int64_t k, int64_t token, int64_t column) {
  const int64_t chunk = column / CHUNK * CHUNK, units = ffn_ceil_div(ffn_min(CHUNK, k - chunk), UNIT);
  return chunk / UNIT * tokens + token * units + column % CHUNK / UNIT;
}

// One unit of x, a token in each quad: at[i] is column i of each lane. Columns beyond the last are zero.
typedef struct {
  vec at[32];
  vec largest;  // magnitude, or NaN if any is not finite
} lanes_of_x;

FFN_INLINE void read_x(const ffn_cpu_piece *p, int64_t token, int64_t column, lanes_of_x *x) {
  const int64_t tokens = ffn_min(QUADS, p->tokens - token), columns = ffn_min(UNIT, p->end - column);
  float natural[QUADS][UNIT];
  if (columns < UNIT) memset(natural, 0, sizeof natural);
  widen(p->x_dtype, operand_at(p->x_dtype, p->x, token, column - p->begin), tokens, columns, natural[0], UNIT);
  const uint8_t *rows[QUADS];
  UNROLL
  for (int q = 0; q < QUADS; q++) rows[q] = (const uint8_t *)natural[ffn_min(q, tokens - 1)];

  vec largest[4] = {0}, poison[4] = {0};
  for (int i = 0; i < 32; i += 4) {
    words square[4];
    UNROLL
    for (int j = 0; j < 4; j++) square[j] = quad_load(rows, (32 * j + i) * (int64_t)sizeof(float));
    quad_transpose(square);
    UNROLL
    for (int j = 0; j < 4; j++) {
      x->at[i + j] = (vec)square[j];
      largest[j] = vec_max(largest[j], vec_abs((vec)square[j]));
      poison[j] = vec_fma((vec)square[j], vec_zero(), poison[j]);
    }
  }
  x->largest = vec_max(vec_max(largest[0], largest[1]), vec_max(largest[2], largest[3])) +
               (poison[0] + poison[1] + poison[2] + poison[3]);
}

// Writes each quad to its token's unit, at the same offset.
FFN_INLINE void store_to_tokens(char *const units[QUADS], size_t offset, words v) {
  UNROLL
  for (int q = 0; q < QUADS; q++) quad_store(units[q] + offset, v, q);
}

// A band against some tokens.
typedef struct {
  const unit *weights;
  ffn_unpacking unpacking;
  const void *x;  // the first token's first unit
  int64_t units, tokens;
  float *sums;
  int64_t sums_stride;
} band_product;

FFN_INLINE void add_to_sums(float *sums, const vec totals[BAND_VECTORS]) {
  vec_store_floats(sums, vec_load_floats(sums) + quad_sums(totals));
}

// `x_unit_bytes` is what one unit of one token takes.
FFN_INLINE void multiply_bands(const ffn_cpu_block *block, int64_t x_unit_bytes,
                               void (*multiply)(const band_product *)) {
  band b = band_of(block);
  for (int64_t token = 0; token < block->tokens; token++)
    memset(block->sums + token * block->sums_stride, 0, (size_t)ffn_round_up(block->rows, LANES) * sizeof(float));

  const int64_t span = X_SPAN_BYTES / (block->tokens * x_unit_bytes) * UNIT;
  for (walk w = walk_begin(block, LANES, CHUNK, span); w.column < block->k; w = walk_next(block, w)) {
    move_band(&b, block, area_of(w));
    SIMD(ffn_cpu_unpack)(&b);
    multiply(&(band_product){.weights = b.units,
                             .unpacking = b.unpacking,
                             .x = (const char *)block->packed_x + w.column / UNIT * block->tokens * x_unit_bytes,
                             .units = ffn_ceil_div(w.depth, UNIT),
                             .tokens = block->tokens,
                             .sums = block->sums + w.row,
                             .sums_stride = block->sums_stride});
  }
}
