// Arranges x to meet units.
//
// It is packed as [chunk][token][unit], and a unit is a list of quads, each of which is broadcast to all rows.
#pragma once

#include "cpu/kernels/operand.h"
#include "cpu/kernels/quantized/unit.h"

enum {
  CHUNK = FFN_CPU_MOST_UNITS * UNIT,  // columns whose units fit the first-level cache
  QUAD_BYTES = 16,
};

// Such a token has loops of its own, which exist for the usual kinds of each format, and may sum in another order.
FFN_INLINE bool is_lone(const ffn_weight_view *weight, int64_t tokens, bool batch_invariant) {
  if (tokens > 1 || batch_invariant) return false;
  const ffn_unpacking unpacking = ffn_unpacking_of(weight);
  return unpacking.fine == ffn_unpacking_of_format(weight->format).fine &&
         (!unpacking.has_zeros || weight->format.code == FFN_FORMAT_INT4);
}

// Of each of a lone token's quads. A whole vector of them can be taken by an instruction straight from the cache, but
// four would fill it.
enum { LONE_COPIES = QUADS <= 2 ? QUADS : 1 };

FFN_INLINE int64_t bytes_of_quads(bool lone, int64_t quads) { return quads * QUAD_BYTES * (lone ? LONE_COPIES : 1); }

FFN_INLINE words load_input(bool lone, const char *x, int quad) {
  const char *from = x + bytes_of_quads(lone, quad);
  return lone && LONE_COPIES == (int)QUADS ? *(const words *)from : quad_broadcast(from);
}

// A unit of x in each quad: those of several tokens or, if there is only one, several of its own. Columns beyond the
// last are zero, and quads beyond the last repeat it.
typedef struct {
  vec at[32];   // each lane's columns
  vec largest;  // magnitude, or NaN if any is not finite
  bool lone;
  char *packed[QUADS];  // where each unit goes
} unit_of_x;

FFN_INLINE int64_t columns_read_together(const ffn_cpu_piece *p) { return p->tokens == 1 ? QUADS * UNIT : UNIT; }

// A piece's rows are short and far apart, so the processor would not prefetch them by itself.
FFN_INLINE void prefetch_next_tokens(const ffn_cpu_piece *p, int64_t token, int64_t column) {
  for (int64_t next = token + QUADS; next < ffn_min(token + 2 * (int64_t)QUADS, p->tokens); next++) {
    const char *row = operand_at(p->x_dtype, p->x, next, column - p->begin).data;
    for (int64_t line = 0; line < UNIT * ffn_dtype_bytes(p->x_dtype); line += CACHE_LINE) prefetch_to_l1(row + line);
  }
}

// A lane takes `run` neighbouring columns in its turn: all 32, unless the codes stay as they lie.
static void read_x(const ffn_cpu_piece *p, int64_t token, int64_t column, int unit_quads, int run, unit_of_x *x) {
  const int64_t tokens = ffn_min(QUADS, p->tokens - token),
                columns = ffn_min(columns_read_together(p), p->end - column);
  float natural[QUADS * UNIT];
  if (columns % UNIT) memset(natural, 0, sizeof natural);
  widen(p->x_dtype, operand_at(p->x_dtype, p->x, token, column - p->begin), tokens, columns, natural, UNIT);
  prefetch_next_tokens(p, token, column);

  const int64_t chunk = column / CHUNK * CHUNK, units = ffn_ceil_div(ffn_min(CHUNK, p->k - chunk), UNIT);
  const int64_t first = chunk / UNIT * p->tokens + token * units + column % CHUNK / UNIT;
  const int64_t filled = tokens * ffn_ceil_div(columns, UNIT), step = p->tokens == 1 ? 1 : units;
  const uint8_t *rows[QUADS];
  x->lone = is_lone(p->weight, p->tokens, p->batch_invariant);
  UNROLL
  for (int q = 0; q < QUADS; q++) {
    const int64_t own = ffn_min(q, filled - 1);
    rows[q] = (const uint8_t *)(natural + own * UNIT);
    x->packed[q] = (char *)p->packed + bytes_of_quads(x->lone, (first + own * step) * unit_quads);
  }

  vec largest[4], poison[4];
  UNROLL
  for (int j = 0; j < 4; j++) largest[j] = poison[j] = vec_zero();
  for (int i = 0; i < 32; i += 4) {
    const int within = i & (run - 1), start = 4 * (i - within) + within;
    words square[4];
    UNROLL
    for (int j = 0; j < 4; j++) square[j] = quad_load(rows, (start + run * j) * (int64_t)sizeof(float));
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
  UNROLL
  for (int q = 0; q < QUADS; q++) {
    char *to = x->packed[q] + bytes_of_quads(x->lone, quad);
    quad_store(to, v, q);
    if (x->lone && LONE_COPIES == 2) quad_store(to + QUAD_BYTES, v, q);
  }
}
