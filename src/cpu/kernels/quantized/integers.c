// Integer codes against an x that is rounded to 8 bits, for any number of tokens. Bound by reading the weights, and
// from about 3 tokens by multiplying bytes.
//
// Each run of 32 inputs has its own scale. A lane sums a run's products exactly, from a start that takes away the
// codes' centre. It scales that, and adds the runs of a chunk in order; then the four lanes are added, and then the
// chunks.
//
// Where the instruction would saturate on wide codes, an input is split into 16 · high + low, and the two planes go
// through the loop as two tokens.
#include "cpu/kernels/quantized/bands.h"

enum { WHOLE_RUN = 2 };  // beside its halves 0 and 1

// One unit of one plane of a token. A coarse weight needs only the first three cache lines.
typedef struct {
  int8_t codes[8][16];
  float scale[4], padding[4];
  struct {
    int32_t start[4];
    float sum[4];  // of the rounded inputs, negated, for the weight's offset
  } parts[3];
} x_unit;

_Static_assert(2 * sizeof(x_unit) <= FFN_CPU_PACKED_UNIT * sizeof(float), "both planes fit");

FFN_INLINE int planes_for(bool wide) { return wide && !DOT_TAKES_WIDE_CODES ? 2 : 1; }
FFN_INLINE size_t place_of_part(int part) { return (size_t)(part + 1) % 3; }

// The nearest integer is in the low bits of a float from 2^23 on.
FFN_INLINE void round_x(const lanes_of_x *x, signed_words rounded[32]) {
  const vec shifter = vec_splat(0x1.8p23F);
  const vec divisor = (vec)words_select((words)(x->largest == 0), (words)vec_splat(1), (words)x->largest);
  for (int i = 0; i < 32; i++) {
    const vec shifted = vec_fma(x->at[i] / divisor, vec_splat(127), shifter);
    rounded[i] = (signed_words)(((words)shifted - (words)shifter) << 24) >> 24;
  }
}

FFN_INLINE void store_part(char *const units[QUADS], int part, words start, vec sum) {
  const size_t offset = offsetof(x_unit, parts) + place_of_part(part) * sizeof((x_unit *)0)->parts[0];
  store_to_tokens(units, offset, start);
  store_to_tokens(units, offset + 4 * sizeof(int32_t), (words)sum);
}

static void store_plane(const ffn_unpacking *unpacking, const signed_words values[32], vec scale,
                        char *const units[QUADS]) {
  const bool wide = unpacking->codes == FFN_WIDE_CODES;
  words centres[2] = {0}, sums[2] = {0};
  UNROLL
  for (int v = 0; v < 8; v++) {
    words codes = {0};
    UNROLL
    for (int b = 0; b < 4; b++) {
      const words value =
          (words)values[unpacking->alternates ? column_in_lane(true, v, b) : column_in_lane(false, v, b)];
      codes |= (value & 255) << 8 * b;
      sums[v / 4] += value;
    }
    centres[v / 4] = dot_add(centres[v / 4], every_byte(unpacking->centre), codes, wide);
    store_to_tokens(units, offsetof(x_unit, codes) + 16 * (size_t)v, codes);
  }
  store_to_tokens(units, offsetof(x_unit, scale), (words)scale);
  for (int half = 0; half < 2; half++)
    store_part(units, half, dot_negate(centres[half]), -floats_of(sums[half]) * scale);
  store_part(units, WHOLE_RUN, dot_negate(dot_join(centres[0], centres[1])), -floats_of(sums[0] + sums[1]) * scale);
}

static void pack_unit(const ffn_cpu_piece *p, const ffn_unpacking *unpacking, int64_t token, int64_t column) {
  lanes_of_x x;
  signed_words rounded[32];
  read_x(p, token, column, &x);
  round_x(&x, rounded);
  const vec scale = x.largest / vec_splat(127);

  const int planes = planes_for(unpacking->codes == FFN_WIDE_CODES);
  char *units[2][QUADS];
  for (int i = 0; i < planes * QUADS; i++) {
    const int64_t plane = ffn_min(token + i % QUADS, p->tokens - 1) * planes + i / QUADS;
    units[i / QUADS][i % QUADS] = (char *)((x_unit *)p->packed + x_unit_index(p->tokens * planes, p->k, plane, column));
  }
  if (planes == 2) {
    signed_words high[32];
    for (int i = 0; i < 32; i++) {
      high[i] = (rounded[i] + 8) >> 4;
      rounded[i] -= high[i] * 16;
    }
    store_plane(unpacking, high, scale * vec_splat(16), units[1]);
  }
  store_plane(unpacking, rounded, scale, units[0]);
}

static void pack(const ffn_cpu_piece *p) {
  const ffn_unpacking unpacking = ffn_unpacking_of_format(p->format);
  for (int64_t token = 0; token < p->tokens; token += QUADS)
    for (int64_t column = p->begin; column < p->end; column += UNIT) pack_unit(p, &unpacking, token, column);
}

// What the loop is compiled for.
typedef struct {
  bool wide, fine, has_offset;
  int width;  // planes in a tile
} tile_kind;

// One part of one unit. `x_stride` is between planes.
FFN_INLINE void multiply_part(tile_kind kind, int part, const unit *weights, const x_unit *x, int64_t x_stride,
                              vec totals[][BAND_VECTORS]) {
  const int half = part % 2, first = 4 * half, end = part == WHOLE_RUN ? 8 : first + 4;
  words sums[TILE_TOKENS][BAND_VECTORS];
  UNROLL
  for (int t = 0; t < kind.width; t++) {
    UNROLL
    for (int r = 0; r < BAND_VECTORS; r++)
      sums[t][r] = quad_broadcast(x[t * x_stride].parts[place_of_part(part)].start);
  }
  UNROLL
  for (int v = first; v < end; v++) {
    words inputs[TILE_TOKENS];
    UNROLL
    for (int t = 0; t < kind.width; t++) inputs[t] = quad_broadcast(x[t * x_stride].codes[v]);
    UNROLL
    for (int r = 0; r < BAND_VECTORS; r++) {
      UNROLL
      for (int t = 0; t < kind.width; t++) sums[t][r] = dot_add(sums[t][r], weights[r].codes[v], inputs[t], kind.wide);
    }
  }
  UNROLL
  for (int t = 0; t < kind.width; t++) {
    const vec x_scale = (vec)quad_broadcast(x[t * x_stride].scale);
    const vec x_sum = (vec)quad_broadcast(x[t * x_stride].parts[place_of_part(part)].sum);
    UNROLL
    for (int r = 0; r < BAND_VECTORS; r++) {
      totals[t][r] = vec_fma(floats_of(dot_total(sums[t][r])), weights[r].scale[half] * x_scale, totals[t][r]);
      if (kind.has_offset) totals[t][r] = vec_fma(weights[r].offset[half], x_sum, totals[t][r]);
    }
  }
}

FFN_INLINE void multiply_tile(tile_kind kind, const band_product *p, int64_t plane) {
  const x_unit *x = (const x_unit *)p->x + plane * p->units;
  vec totals[TILE_TOKENS][BAND_VECTORS] = {0};
  for (int64_t u = 0; u < p->units; u++) {
    const unit *weights = p->weights + u * BAND_VECTORS;
    multiply_part(kind, kind.fine ? 0 : WHOLE_RUN, weights, x + u, p->units, totals);
    if (kind.fine) multiply_part(kind, 1, weights, x + u, p->units, totals);
  }
  UNROLL
  for (int t = 0; t < kind.width; t++)
    add_to_sums(p->sums + (plane + t) / planes_for(kind.wide) * p->sums_stride, totals[t]);
}

// Whole tiles, and then ever narrower ones.
FFN_INLINE void multiply_tiles(tile_kind kind, const band_product *p) {
  const int64_t planes = p->tokens * planes_for(kind.wide);
  int64_t plane = 0;
  UNROLL
  for (kind.width = TILE_TOKENS; kind.width >= planes_for(kind.wide); kind.width /= 2)
    for (; plane + kind.width <= planes; plane += kind.width) multiply_tile(kind, p, plane);
}

static void multiply_band(const band_product *p) {
  const ffn_unpacking *u = &p->unpacking;
  const int wanted = 4 * (u->codes == FFN_WIDE_CODES) + 2 * u->fine + (u->has_minimum || u->has_zeros);
  UNROLL
  for (int kind = 0; kind < 8; kind++)
    if (kind == wanted) multiply_tiles((tile_kind){.wide = kind & 4, .fine = kind & 2, .has_offset = kind & 1}, p);
}

static void multiply(const ffn_cpu_block *block) {
  const bool wide = ffn_unpacking_of_format(block->weight->format).codes == FFN_WIDE_CODES;
  multiply_bands(block, planes_for(wide) * (int64_t)sizeof(x_unit), multiply_band);
}

const ffn_cpu_kernel DOT_SIMD(ffn_cpu_integers) = {
    .row_multiple = LANES, .token_multiple = 1, .pack = pack, .multiply = multiply};
