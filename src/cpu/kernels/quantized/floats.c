// Few tokens against quantised weights, with x as it is. Bound by turning codes into floats.
//
// A lane adds its 16 or 32 products in order, scales the sum, and adds those of a chunk in order; then the four lanes
// are added, and then the chunks. A centre or a minimum is taken from each code, never from a sum, where it would
// cancel.
#include "cpu/kernels/quantized/bands.h"

// A signed code is widened by moving it to the top of its lane, which makes it 2^24 times too large. Runs of x that
// could then overflow are lowered by as much.
#define TOP_BYTE 0x1p24F
#define HUGE_INPUT 0x1p88F

typedef struct {
  float inputs[8][4][4];  // [v][b][lane]
  float factor[4];        // undoes the lowering
} x_unit;

_Static_assert(sizeof(x_unit) <= FFN_CPU_PACKED_UNIT * sizeof(float), "it fits");

static void pack_unit(const ffn_cpu_piece *p, bool alternates, int64_t token, int64_t column) {
  lanes_of_x x;
  read_x(p, token, column, &x);
  char *units[QUADS];
  for (int q = 0; q < QUADS; q++)
    units[q] = (char *)((x_unit *)p->packed + x_unit_index(p->tokens, p->k, ffn_min(token + q, p->tokens - 1), column));

  const words modest = (words)(x.largest < HUGE_INPUT);
  const vec factor = (vec)words_select(modest, (words)vec_splat(1), (words)vec_splat(TOP_BYTE));
  const vec lowering = vec_splat(1) / factor;
  for (int i = 0; i < 32; i++)
    store_to_tokens(units, 16 * (size_t)i, (words)(x.at[column_in_lane(alternates, i / 4, i % 4)] * lowering));
  store_to_tokens(units, offsetof(x_unit, factor), (words)factor);
}

static void pack(const ffn_cpu_piece *p) {
  const bool alternates = ffn_unpacking_of_format(p->format).alternates;
  for (int64_t token = 0; token < p->tokens; token += QUADS)
    for (int64_t column = p->begin; column < p->end; column += UNIT) pack_unit(p, alternates, token, column);
}

// The ways from a code to what is multiplied.
typedef enum {
  CENTRED,       // code - centre fits a signed byte
  NARROW_ZEROS,  // and so does code - zero
  WIDE_ZEROS,
  WITH_MINIMUM,  // the only one that scales each code
  E4M3,
  NF4,
  WAYS
} way;

static way way_for(const ffn_unpacking *u) {
  if (u->codes == FFN_E4M3_CODES) return E4M3;
  if (u->codes == FFN_NF4_CODES) return NF4;
  if (u->has_zeros) return u->codes == FFN_WIDE_CODES ? WIDE_ZEROS : NARROW_ZEROS;
  return u->has_minimum ? WITH_MINIMUM : CENTRED;
}

FFN_INLINE float correction_for(way w) { return w <= NARROW_ZEROS ? 1 / TOP_BYTE : w == E4M3 ? 256 : 1; }

FFN_INLINE void widen_weights(way w, const unit *weights, int half, int v, words centre, vec out[4]) {
  if (w <= NARROW_ZEROS) {
    const words centred = (words)((octets)weights->codes[v] - (octets)(w == CENTRED ? centre : weights->zero[half]));
    UNROLL
    for (uint32_t b = 0; b < 4; b++) out[b] = floats_of(quad_top_bytes(centred, b, 4));
    return;
  }
  widen_codes(w == E4M3 ? FFN_E4M3_CODES : w == NF4 ? FFN_NF4_CODES : FFN_WIDE_CODES, weights->codes[v], out);
  UNROLL
  for (int b = 0; b < 4; b++) {
    if (w == WIDE_ZEROS) out[b] -= floats_of(weights->zero[half] & 255);
    if (w == WITH_MINIMUM) out[b] = vec_fma(out[b], weights->scale[half], -weights->offset[half]);
  }
}

// Codes [first, end) of one unit, which share a scale. `x_stride` is between tokens.
FFN_INLINE void multiply_part(way w, int width, const unit *weights, int first, int end, words centre, const x_unit *x,
                              int64_t x_stride, vec totals[][BAND_VECTORS]) {
  const int half = first / 4;
  vec sums[TILE_TOKENS][BAND_VECTORS] = {0};
#pragma GCC unroll 1
  for (int v = first; v < end; v++) {
    UNROLL
    for (int r = 0; r < BAND_VECTORS; r++) {
      vec values[4];
      widen_weights(w, &weights[r], half, v, centre, values);
      UNROLL
      for (int i = 0; i < 4 * width; i++) {
        const int b = i / width, t = i % width;
        vec_accumulate(&sums[t][r], values[b], (vec)quad_broadcast(x[t * x_stride].inputs[v][b]));
      }
    }
  }
  UNROLL
  for (int t = 0; t < width; t++) {
    const vec factor = (vec)quad_broadcast(x[t * x_stride].factor) * vec_splat(correction_for(w));
    UNROLL
    for (int r = 0; r < BAND_VECTORS; r++)
      totals[t][r] = w == WITH_MINIMUM ? vec_fma(sums[t][r], factor, totals[t][r])
                                       : vec_fma(sums[t][r] * factor, weights[r].scale[half], totals[t][r]);
  }
}

FFN_INLINE void multiply_tile(way w, int width, const band_product *p, int64_t token) {
  const x_unit *x = (const x_unit *)p->x + token * p->units;
  const words centre = every_byte(p->unpacking.centre);
  const int part = p->unpacking.fine ? 4 : 8;
  vec totals[TILE_TOKENS][BAND_VECTORS] = {0};
  for (int64_t u = 0; u < p->units; u++)
    for (int first = 0; first < 8; first += part)
      multiply_part(w, width, p->weights + u * BAND_VECTORS, first, first + part, centre, x + u, p->units, totals);
  UNROLL
  for (int t = 0; t < width; t++) add_to_sums(p->sums + (token + t) * p->sums_stride, totals[t]);
}

// Whole tiles, and then ever narrower ones.
FFN_INLINE void multiply_tiles(way w, const band_product *p) {
  int64_t token = 0;
  UNROLL
  for (int width = TILE_TOKENS; width > 0; width /= 2)
    for (; token + width <= p->tokens; token += width) multiply_tile(w, width, p, token);
}

static void multiply_band(const band_product *p) {
  const way wanted = way_for(&p->unpacking);
  UNROLL
  for (int w = 0; w < WAYS; w++)
    if (w == (int)wanted) multiply_tiles((way)w, p);
}

static void multiply(const ffn_cpu_block *block) { multiply_bands(block, sizeof(x_unit), multiply_band); }

const ffn_cpu_kernel SIMD(ffn_cpu_floats) = {
    .row_multiple = LANES, .token_multiple = 1, .pack = pack, .multiply = multiply};
