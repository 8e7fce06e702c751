// Integer codes against an x that is rounded to 8 bits, for any number of tokens. Bound by reading the weights, and
// from about 3 tokens by multiplying bytes.
//
// Each run of 32 inputs has its own scale, as planes.h describes. A lane adds the runs of a chunk in order; then the
// four lanes are added, and then the chunks.
//
// Where the instruction would saturate on wide codes, an input is split into 16 · high + low, and the two planes go
// through the loop as two tokens.
#include "cpu/kernels/quantized/planes.h"
#include "cpu/kernels/quantized/sweep.h"

_Static_assert(2 * PLANE_QUADS * 4 <= FFN_CPU_PACKED_UNIT, "both planes fit");

FFN_INLINE bool takes_codes(ffn_codes codes) { return codes == FFN_NARROW_CODES || codes == FFN_WIDE_CODES; }

// Where sums have 16 bits and need adding anyway, a lone token's are cheaper to transpose than these codes.
FFN_INLINE bool transposes_sums(ffn_unpacking u) { return u.has_k_nibbles && !DOT_TAKES_WIDE_CODES; }

FFN_INLINE bool keeps_order(ffn_format format, const ffn_weight_view *weight, int64_t k) {
  (void)weight, (void)k;
  return transposes_sums(ffn_unpacking_of_format(format));
}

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

static void pack_unit(const ffn_cpu_piece *p, const ffn_unpacking *unpacking, int64_t token, int64_t column) {
  const int planes = planes_for(unpacking->codes);
  unit_of_x x;
  signed_words rounded[32], high[32];
  read_x(p, token, column, planes * PLANE_QUADS, 32, &x);
  round_x(&x, rounded);
  const vec scale = x.largest / vec_splat(127);
  if (planes == 2) {
    for (int i = 0; i < 32; i++) {
      high[i] = (rounded[i] + 8) >> 4;
      rounded[i] -= high[i] * 16;
    }
    store_plane(&x, unpacking, PLANE_QUADS, high, scale * vec_splat(16), false);
  }
  store_plane(&x, unpacking, 0, rounded, scale, x.lone && transposes_sums(*unpacking));
}

static void pack(const ffn_cpu_piece *p) {
  const ffn_unpacking unpacking = ffn_unpacking_of(p->weight);
  for (int64_t token = 0; token < p->tokens; token += QUADS)
    for (int64_t column = p->begin; column < p->end; column += columns_read_together(p))
      pack_unit(p, &unpacking, token, column);
}

FFN_INLINE int64_t x_unit_bytes(ffn_codes codes, bool lone) {
  return planes_for(codes) * bytes_of_quads(lone, PLANE_QUADS);
}

FFN_INLINE vec times_lone_token(ffn_unpacking u, const unit *weights, const char *x, int64_t index, vec total) {
  x += index * x_unit_bytes(u.codes, true);
  return transposes_sums(u) ? add_plane_as_it_lies(weights, x, total)
                            : add_lone_planes(u, weights, x, planes_for(u.codes), total);
}

FFN_INLINE void multiply_tile(tile_kind kind, const band_product *p, int64_t token) {
  const int planes = planes_for(kind.codes);
  const int64_t unit_bytes = x_unit_bytes(kind.codes, false);
  vec totals[TILE_TOKENS][BAND_VECTORS];
  clear_tile(totals, kind.width);
  for (int64_t u = 0; u < p->units; u++) {
    const char *inputs[TILE_TOKENS];
    UNROLL
    for (int t = 0; t < kind.width; t++)
      inputs[t] =
          p->x + ((token + t / planes) * p->units + u) * unit_bytes + t % planes * bytes_of_quads(false, PLANE_QUADS);
    multiply_by_planes(kind, p->weights.units + u * BAND_VECTORS, inputs, totals);
  }
  UNROLL
  for (int t = 0; t < kind.width; t++) p->sums[token + t / planes] += quad_sums(totals[t]);
}

// Whole tiles, and then single tokens.
FFN_INLINE void multiply_tiles(ffn_codes codes, bool fine, bool has_zeros, bool has_minimum, const band_product *p) {
  const int planes = planes_for(codes), tile_tokens = TILE_TOKENS / planes;
  tile_kind kind = {codes, fine, has_zeros, has_minimum, false, TILE_TOKENS, BAND_VECTORS};
  int64_t token = 0;
  for (; token + tile_tokens <= p->tokens; token += tile_tokens) {
    prefetch_for_tile(p, token / tile_tokens);
    multiply_tile(kind, p, token);
  }
  kind.width = planes;
  for (; tile_tokens > 1 && token < p->tokens; token++) multiply_tile(kind, p, token);
}

FFN_INLINE void multiply_as(ffn_codes codes, bool fine, const band_product *p) {
  const ffn_unpacking *u = &p->weights.unpacking;
  if (u->has_zeros)
    multiply_tiles(codes, fine, true, false, p);
  else if (codes == FFN_NARROW_CODES && u->has_minimum)
    multiply_tiles(codes, fine, false, true, p);
  else
    multiply_tiles(codes, fine, false, false, p);
}

static void multiply_band(const band_product *p) {
  const ffn_unpacking *u = &p->weights.unpacking;
  const bool wide = u->codes == FFN_WIDE_CODES && DOT_TELLS_WIDE_CODES;
  SIMD(ffn_cpu_unpack)(&p->weights);
  if (wide && u->fine) multiply_as(FFN_WIDE_CODES, true, p);
  if (wide && !u->fine) multiply_as(FFN_WIDE_CODES, false, p);
  if (!wide && u->fine) multiply_as(FFN_NARROW_CODES, true, p);
  if (!wide && !u->fine) multiply_as(FFN_NARROW_CODES, false, p);
}

static void multiply(const ffn_cpu_block *block) {
  const bool lone = is_lone(block->weight, block->tokens, block->batch_invariant);
  const int64_t unit_bytes = x_unit_bytes(ffn_unpacking_of_format(block->weight->format).codes, lone);
  if (lone && can_sweep(block))
    sweep(block);
  else
    multiply_bands(block, unit_bytes, lone ? lone_token_loop(block->weight) : multiply_band);
}

const ffn_cpu_kernel DOT_SIMD(ffn_cpu_integers) = {
    .row_multiple = LANES, .token_multiple = 1, .lone_room = 2, .pack = pack, .multiply = multiply};
