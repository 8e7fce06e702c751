// Integer codes against an x that is rounded to 8 bits, for any number of tokens. Bound by reading the weights, and
// from about 3 tokens by multiplying bytes.
//
// Each run of 32 inputs has its own scale. A lane sums a run's products exactly, from a start that takes away the
// codes' centre. It scales that, and adds the runs of a chunk in order; then the four lanes are added, and then the
// chunks.
//
// Where the instruction would saturate on wide codes, an input is split into 16 · high + low, and the two planes go
// through the loop as two tokens.
#include "cpu/kernels/quantized/lone_token.h"

// The quads of a plane's unit. A part is either half of each run, or all of it. Each has its start and then, for the
// weight's offset, the negated sum of its rounded inputs. A coarse weight reads only the first three cache lines.
enum { SCALE = 8, WHOLE_RUN = 9, FIRST_HALF = 11, SECOND_HALF = 13, PLANE_QUADS = 16 };
_Static_assert(2 * PLANE_QUADS * 4 <= FFN_CPU_PACKED_UNIT, "both planes fit");

FFN_INLINE bool takes_codes(ffn_codes codes) { return codes == FFN_NARROW_CODES || codes == FFN_WIDE_CODES; }
FFN_INLINE int planes_for(ffn_codes codes) { return codes == FFN_WIDE_CODES && !DOT_TAKES_WIDE_CODES ? 2 : 1; }

// The nearest integer is in the low bits of a float from 2^23 on. Tiny runs are raised first, or the factor would
// overflow.
FFN_INLINE void round_x(const unit_of_x *x, signed_words rounded[32]) {
  const vec raising = (vec)words_select((words)(x->largest < 0x1p-64F), (words)vec_splat(0x1p64F), (words)vec_splat(1));
  const vec factor = vec_splat(127) / vec_max(vec_splat(0x1p-100F), x->largest * raising);
  for (int i = 0; i < 32; i++) {
    const vec shifted = vec_fma(x->at[i] * raising, factor, vec_splat(0x1.8p23F));
    rounded[i] = (signed_words)((words)shifted << 24) >> 24;
  }
}

FFN_INLINE void store_part(const unit_of_x *x, int quad, words centres, words sums, vec scale) {
  store_input(x, quad, dot_negate(centres));
  store_input(x, quad + 1, (words)(-floats_of(sums) * scale));
}

static void store_plane(const unit_of_x *x, const ffn_unpacking *unpacking, int plane, const signed_words values[32],
                        vec scale) {
  const int first = plane * PLANE_QUADS;
  words centres[2], sums[2];
  UNROLL
  for (int half = 0; half < 2; half++) {
    centres[half] = sums[half] = (words){0};
    for (int v = 4 * half; v < 4 * half + 4; v++) {
      words codes = {0};
      UNROLL
      for (int b = 0; b < 4; b++) {
        const words value = (words)values[column_in_lane(unpacking->alternates, v, b)];
        codes |= (value & 255) << 8 * b;
        sums[half] += value;
      }
      centres[half] = dot_add(centres[half], every_byte(unpacking->centre), codes, unpacking->codes == FFN_WIDE_CODES);
      store_input(x, first + v, codes);
    }
  }
  store_input(x, first + SCALE, (words)scale);
  store_part(x, first + WHOLE_RUN, dot_join(centres[0], centres[1]), sums[0] + sums[1], scale);
  store_part(x, first + FIRST_HALF, centres[0], sums[0], scale);
  store_part(x, first + SECOND_HALF, centres[1], sums[1], scale);
}

static void pack_unit(const ffn_cpu_piece *p, const ffn_unpacking *unpacking, int64_t token, int64_t column) {
  const int planes = planes_for(unpacking->codes);
  unit_of_x x;
  signed_words rounded[32], high[32];
  read_x(p, token, column, planes * PLANE_QUADS, &x);
  round_x(&x, rounded);
  const vec scale = x.largest / vec_splat(127);
  if (planes == 2) {
    for (int i = 0; i < 32; i++) {
      high[i] = (rounded[i] + 8) >> 4;
      rounded[i] -= high[i] * 16;
    }
    store_plane(&x, unpacking, 1, high, scale * vec_splat(16));
  }
  store_plane(&x, unpacking, 0, rounded, scale);
}

static void pack(const ffn_cpu_piece *p) {
  const ffn_unpacking unpacking = ffn_unpacking_of(p->weight);
  for (int64_t token = 0; token < p->tokens; token += QUADS)
    for (int64_t column = p->begin; column < p->end; column += UNIT) pack_unit(p, &unpacking, token, column);
}

// What the loop is compiled for.
typedef struct {
  ffn_codes codes;
  bool fine, has_offset, lone;
  int width, height;  // planes, and vectors of rows
} tile_kind;

// One part of one unit. x[t] is that unit of plane t.
FFN_INLINE void multiply_part(tile_kind kind, int part, const unit *weights, const char *const x[],
                              vec totals[][BAND_VECTORS]) {
  const int half = part == SECOND_HALF, first = 4 * half, end = part == WHOLE_RUN ? 8 : first + 4;
  words sums[TILE_TOKENS][BAND_VECTORS];
  UNROLL
  for (int t = 0; t < kind.width; t++) {
    UNROLL
    for (int r = 0; r < kind.height; r++) sums[t][r] = load_input(kind.lone, x[t], part);
  }
  UNROLL
  for (int v = first; v < end; v++) {
    UNROLL
    for (int r = 0; r < kind.height; r++) {
      UNROLL
      for (int t = 0; t < kind.width; t++)
        sums[t][r] =
            dot_add(sums[t][r], weights[r].codes[v], load_input(kind.lone, x[t], v), kind.codes == FFN_WIDE_CODES);
    }
  }
  UNROLL
  for (int t = 0; t < kind.width; t++) {
    const vec x_scale = (vec)load_input(kind.lone, x[t], SCALE), x_sum = (vec)load_input(kind.lone, x[t], part + 1);
    UNROLL
    for (int r = 0; r < kind.height; r++) {
      if (kind.has_offset) totals[t][r] = vec_fma(weights[r].offset[half], x_sum, totals[t][r]);
      totals[t][r] = vec_fma(floats_of(dot_total(sums[t][r])), weights[r].scale[half] * x_scale, totals[t][r]);
    }
  }
}

// `x_stride` is between tokens, in bytes.
FFN_INLINE void multiply_unit(tile_kind kind, const unit *weights, const char *x, int64_t x_stride,
                              vec totals[][BAND_VECTORS]) {
  const int planes = planes_for(kind.codes);
  const char *inputs[TILE_TOKENS];
  UNROLL
  for (int t = 0; t < kind.width; t++)
    inputs[t] = x + t / planes * x_stride + t % planes * bytes_of_quads(kind.lone, PLANE_QUADS);
  multiply_part(kind, kind.fine ? FIRST_HALF : WHOLE_RUN, weights, inputs, totals);
  if (kind.fine) multiply_part(kind, SECOND_HALF, weights, inputs, totals);
}

FFN_INLINE int64_t x_unit_bytes(ffn_codes codes, bool lone) {
  return planes_for(codes) * bytes_of_quads(lone, PLANE_QUADS);
}

FFN_INLINE vec times_lone_token(ffn_unpacking u, const unit *weights, const char *x, int64_t index, vec total) {
  const tile_kind kind = {u.codes, u.fine, u.has_minimum || u.has_zeros, true, planes_for(u.codes), 1};
  vec totals[2][BAND_VECTORS];
  totals[0][0] = total;
  totals[1][0] = vec_zero();
  multiply_unit(kind, weights, x + index * x_unit_bytes(u.codes, true), 0, totals);
  if (kind.width == 2) totals[0][0] += totals[1][0];
  return totals[0][0];
}

FFN_INLINE void multiply_tile(tile_kind kind, const band_product *p, int64_t token) {
  const int64_t unit_bytes = x_unit_bytes(kind.codes, false), x_stride = p->units * unit_bytes;
  vec totals[TILE_TOKENS][BAND_VECTORS];
  clear_tile(totals, kind.width);
  for (int64_t u = 0; u < p->units; u++)
    multiply_unit(kind, p->weights.units + u * BAND_VECTORS, p->x + token * x_stride + u * unit_bytes, x_stride,
                  totals);
  UNROLL
  for (int t = 0; t < kind.width; t++) p->sums[token + t / planes_for(kind.codes)] += quad_sums(totals[t]);
}

// Whole tiles, and then single tokens.
FFN_INLINE void multiply_tiles(ffn_codes codes, bool fine, bool has_offset, const band_product *p) {
  const int planes = planes_for(codes), tile_tokens = TILE_TOKENS / planes;
  int64_t token = 0;
  for (; token + tile_tokens <= p->tokens; token += tile_tokens)
    multiply_tile((tile_kind){codes, fine, has_offset, false, TILE_TOKENS, BAND_VECTORS}, p, token);
  for (; tile_tokens > 1 && token < p->tokens; token++)
    multiply_tile((tile_kind){codes, fine, has_offset, false, planes, BAND_VECTORS}, p, token);
}

static void multiply_band(const band_product *p) {
  const ffn_unpacking *u = &p->weights.unpacking;
  const int wanted = 4 * (u->codes == FFN_WIDE_CODES) + 2 * u->fine + (u->has_minimum || u->has_zeros);
  SIMD(ffn_cpu_unpack)(&p->weights);
  UNROLL
  for (int kind = 0; kind < 8; kind++)
    if (kind == wanted) multiply_tiles(kind & 4 ? FFN_WIDE_CODES : FFN_NARROW_CODES, kind & 2, kind & 1, p);
}

static void multiply(const ffn_cpu_block *block) {
  const bool lone = is_lone(block->weight, block->tokens, block->batch_invariant);
  const int64_t unit_bytes = x_unit_bytes(ffn_unpacking_of_format(block->weight->format).codes, lone);
  multiply_bands(block, lone, unit_bytes, lone ? lone_token_loop(block->weight) : multiply_band);
}

const ffn_cpu_kernel DOT_SIMD(ffn_cpu_integers) = {
    .row_multiple = LANES, .token_multiple = QUADS, .pack = pack, .multiply = multiply};
