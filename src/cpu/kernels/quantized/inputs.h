// Arranges x to meet units.
//
// It is packed as [chunk][token][unit], and a unit is a list of quads, each of which is broadcast to all rows. A lone
// token has each quad repeated to a whole vector instead, which an instruction can take straight from the cache.
#pragma once

#include "cpu/kernels/operand.h"
#include "cpu/kernels/quantized/unit.h"

enum {
  CHUNK = 8 * UNIT,  // columns whose units fit the first-level cache
  QUAD_BYTES = 16,
};

// Such a token has loops of its own, which exist for the usual kinds of each format, and may sum in another order.
FFN_INLINE bool is_lone(const ffn_weight_view *weight, int64_t tokens, bool batch_invariant) {
  if (tokens > 1 || batch_invariant) return false;
  const ffn_unpacking unpacking = ffn_unpacking_of(weight);
  return unpacking.fine == ffn_unpacking_of_format(weight->format).fine &&
         (!unpacking.has_zeros || weight->format.code == FFN_FORMAT_INT4);
}

FFN_INLINE int64_t bytes_of_quads(bool lone, int64_t quads) {
  return quads * (lone ? (int64_t)sizeof(words) : QUAD_BYTES);
}

FFN_INLINE words load_input(bool lone, const char *x, int quad) {
  return lone ? ((const words *)x)[quad] : quad_broadcast(x + bytes_of_quads(false, quad));
}

// One unit of x, with a token in each quad. Columns beyond the last are zero, and tokens beyond the last repeat it.
typedef struct {
  vec at[32];   // each lane's columns
  vec largest;  // magnitude, or NaN if any is not finite
  bool lone;
  char *packed[QUADS];  // where each token's unit goes
} unit_of_x;

FFN_INLINE void read_x(const ffn_cpu_piece *p, int64_t token, int64_t column, int unit_quads, unit_of_x *x) {
  const int64_t tokens = ffn_min(QUADS, p->tokens - token), columns = ffn_min(UNIT, p->end - column);
  float natural[QUADS][UNIT];
  if (columns < UNIT) memset(natural, 0, sizeof natural);
  widen(p->x_dtype, operand_at(p->x_dtype, p->x, token, column - p->begin), tokens, columns, natural[0], UNIT);

  const int64_t chunk = column / CHUNK * CHUNK, units = ffn_ceil_div(ffn_min(CHUNK, p->k - chunk), UNIT);
  const uint8_t *rows[QUADS];
  x->lone = is_lone(p->weight, p->tokens, p->batch_invariant);
  UNROLL
  for (int q = 0; q < QUADS; q++) {
    const int64_t own = ffn_min(q, tokens - 1),
                  index = chunk / UNIT * p->tokens + (token + own) * units + column % CHUNK / UNIT;
    rows[q] = (const uint8_t *)natural[own];
    x->packed[q] = (char *)p->packed + bytes_of_quads(x->lone, index * unit_quads);
  }

  vec largest[4], poison[4];
  UNROLL
  for (int j = 0; j < 4; j++) largest[j] = poison[j] = vec_zero();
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

FFN_INLINE void store_input(const unit_of_x *x, int quad, words v) {
  if (x->lone) {
    ((words *)x->packed[0])[quad] = v;
    return;
  }
  UNROLL
  for (int q = 0; q < QUADS; q++) quad_store(x->packed[q] + bytes_of_quads(false, quad), v, q);
}
