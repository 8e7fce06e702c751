// Few tokens against quantised weights, with x as it is. Bound by turning codes into floats.
//
// A lane adds its 16 or 32 products in order, scales the sum, and adds those of a chunk in order; then the four lanes
// are added, and then the chunks. A centre or a minimum is taken from each code, never from a sum, where it would
// cancel.
#include "cpu/kernels/quantized/digits.h"
#include "cpu/kernels/quantized/lone_token.h"

// A signed code is widened by moving it to the top of its lane, which makes it 2^24 times too large. Runs of x that
// could then overflow are lowered by as much.
#define TOP_BYTE 0x1p24F
#define HUGE_INPUT 0x1p88F

// The quads of a unit of x: one for each byte of the codes, and the factor that undoes the lowering. A lone token's
// begins with its number of digits, and has those instead if that is not zero.
enum {
  FACTOR = 32,
  X_QUADS = 33,
  LONE_QUADS = 1 + (DIGITS_QUADS > (int)X_QUADS ? DIGITS_QUADS : X_QUADS),
  LONE_ROOM = (LONE_QUADS * 4 * LONE_COPIES + FFN_CPU_PACKED_UNIT - 1) / FFN_CPU_PACKED_UNIT,  // in tokens
};
_Static_assert(X_QUADS * 4 <= FFN_CPU_PACKED_UNIT && LONE_ROOM <= (int)FFN_CPU_LONE_ROOM, "they fit");

static void store_floats(const unit_of_x *x, bool alternates, int first) {
  const words modest = (words)(x->largest < HUGE_INPUT);
  const vec factor = (vec)words_select(modest, (words)vec_splat(1), (words)vec_splat(TOP_BYTE));
  const vec lowering = vec_splat(1) / factor;
  for (int i = 0; i < 32; i++)
    store_input(x, first + i, (words)(x->at[column_in_lane(alternates, i / 4, i % 4)] * lowering));
  store_input(x, first + FACTOR, (words)factor);
}

// Where a unit has one scale, it does not matter which lane takes which columns.
FFN_INLINE bool keeps_order(ffn_format format, const ffn_weight_view *weight, int64_t k) {
  const bool one_scale = weight->groups == 1 || weight->block_columns % UNIT == 0;
  return ffn_row_of(format).scaling >= FFN_WITH_SCALES && one_scale && k % UNIT == 0;
}

static void pack_lone_token(const ffn_cpu_piece *p, const ffn_unpacking *unpacking, int64_t column) {
  const int columns_in_a_word = unpacking->alternates ? 8 : 4;
  unit_of_x x;
  read_x(p, 0, column, LONE_QUADS, keeps_order(p->weight->format, p->weight, p->k) ? columns_in_a_word : 32, &x);
  const words digits = takes_digits(*unpacking) ? store_digits(&x, unpacking, 1) : (words){0};
  store_input(&x, 0, digits);

  words unwanted[1 + X_QUADS];
  bool needs_floats = false;
  for (int q = 0; q < QUADS; q++) {
    needs_floats |= !digits[4 * q];
    if (digits[4 * q]) x.packed[q] = (char *)unwanted;
  }
  if (needs_floats) store_floats(&x, unpacking->alternates, 1);
}

static void pack_tokens(const ffn_cpu_piece *p, const ffn_unpacking *unpacking, int64_t column) {
  for (int64_t token = 0; token < p->tokens; token += QUADS) {
    unit_of_x x;
    read_x(p, token, column, X_QUADS, 32, &x);
    store_floats(&x, unpacking->alternates, 0);
  }
}

static void pack(const ffn_cpu_piece *p) {
  const ffn_unpacking unpacking = ffn_unpacking_of(p->weight);
  const bool lone = is_lone(p->weight, p->tokens, p->batch_invariant);
  for (int64_t column = p->begin; column < p->end; column += columns_read_together(p))
    (lone ? pack_lone_token : pack_tokens)(p, &unpacking, column);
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

FFN_INLINE way way_for(const ffn_unpacking *u) {
  if (u->codes == FFN_E4M3_CODES) return E4M3;
  if (u->codes == FFN_NF4_CODES) return NF4;
  if (u->has_zeros) return u->codes == FFN_WIDE_CODES ? WIDE_ZEROS : NARROW_ZEROS;
  return u->has_minimum ? WITH_MINIMUM : CENTRED;
}

FFN_INLINE float correction_for(way w) { return w <= NARROW_ZEROS ? 1 / TOP_BYTE : 1; }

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

FFN_INLINE vec add_scaled(way w, const unit *weights, int half, words x_factor, vec sum, vec total) {
  const vec factor = (vec)x_factor * vec_splat(correction_for(w));
  return w == WITH_MINIMUM ? vec_fma(sum, factor, total) : vec_fma(sum * factor, weights->scale[half], total);
}

FFN_INLINE bool takes_codes(ffn_codes codes) { return (void)codes, true; }

// A single vector of rows needs a sum for each byte, to keep the FMA units busy.
FFN_INLINE vec times_lone_token(ffn_unpacking u, const unit *weights, const char *x, int64_t index, vec total) {
  const way w = way_for(&u);
  const int part = u.fine ? 4 : 8;
  x += index * bytes_of_quads(true, LONE_QUADS);
  const uint32_t digits = *(const uint32_t *)x;
  x += bytes_of_quads(true, 1);
  if (takes_digits(u) && digits) return add_digits(u, weights, x, digits, total);
  UNROLL
  for (int first = 0; first < 8; first += part) {
    vec sums[4];
    UNROLL
    for (int v = first; v < first + part; v++) {
      vec values[4];
      widen_weights(w, weights, first / 4, v, every_byte(u.centre), values);
      UNROLL
      for (int b = 0; b < 4; b++) {
        const vec input = (vec)load_input(true, x, 4 * v + b);
        if (v == first)
          sums[b] = values[b] * input;
        else
          sums[b] = vec_fma(values[b], input, sums[b]);
      }
    }
    total = add_scaled(w, weights, first / 4, load_input(true, x, FACTOR), (sums[0] + sums[1]) + (sums[2] + sums[3]),
                       total);
  }
  return total;
}

// Codes [first, end) of one unit, which share a scale. `x_stride` is between tokens, in bytes.
FFN_INLINE void multiply_part(way w, int width, const unit *weights, int first, int end, words centre, const char *x,
                              int64_t x_stride, vec totals[][BAND_VECTORS]) {
  const int half = first / 4;
  vec sums[TILE_TOKENS][BAND_VECTORS];
  clear_tile(sums, width);
  int v = first;
  do {
    UNROLL
    for (int r = 0; r < BAND_VECTORS; r++) {
      vec values[4];
      widen_weights(w, &weights[r], half, v, centre, values);
      UNROLL
      for (int i = 0; i < 4 * width; i++) {
        const int b = i / width, t = i % width;
        vec_accumulate(&sums[t][r], values[b], (vec)load_input(false, x + t * x_stride, 4 * v + b));
      }
    }
  } while (++v < end);
  UNROLL
  for (int i = 0; i < width * BAND_VECTORS; i++) {
    const int t = i / BAND_VECTORS, r = i % BAND_VECTORS;
    totals[t][r] =
        add_scaled(w, &weights[r], half, load_input(false, x + t * x_stride, FACTOR), sums[t][r], totals[t][r]);
  }
}

FFN_INLINE void multiply_tile(way w, int width, const band_product *p, int64_t token) {
  const int64_t unit_bytes = bytes_of_quads(false, X_QUADS), x_stride = p->units * unit_bytes;
  const words centre = every_byte(p->weights.unpacking.centre);
  const int part = p->weights.unpacking.fine ? 4 : 8;
  vec totals[TILE_TOKENS][BAND_VECTORS];
  clear_tile(totals, width);
  for (int64_t u = 0; u < p->units; u++)
    for (int first = 0; first < 8; first += part)
      multiply_part(w, width, p->weights.units + u * BAND_VECTORS, first, first + part, centre,
                    p->x + token * x_stride + u * unit_bytes, x_stride, totals);
  UNROLL
  for (int t = 0; t < width; t++) p->sums[token + t] += quad_sums(totals[t]);
}

// Whole tiles, and then ever narrower ones.
FFN_INLINE void multiply_tiles(way w, const band_product *p) {
  int64_t token = 0;
  UNROLL
  for (int width = TILE_TOKENS; width > 0; width /= 2)
    for (; token + width <= p->tokens; token += width) multiply_tile(w, width, p, token);
}

static void multiply_band(const band_product *p) {
  const way wanted = way_for(&p->weights.unpacking);
  SIMD(ffn_cpu_unpack)(&p->weights);
  UNROLL
  for (int w = 0; w < WAYS; w++)
    if (w == (int)wanted) multiply_tiles((way)w, p);
}

static void multiply(const ffn_cpu_block *block) {
  const bool lone = is_lone(block->weight, block->tokens, block->batch_invariant);
  multiply_bands(block, bytes_of_quads(lone, lone ? LONE_QUADS : X_QUADS),
                 lone ? lone_token_loop(block->weight) : multiply_band);
}

const ffn_cpu_kernel DOT_SIMD(ffn_cpu_floats) = {
    .row_multiple = LANES, .token_multiple = 1, .lone_room = LONE_ROOM, .pack = pack, .multiply = multiply};
