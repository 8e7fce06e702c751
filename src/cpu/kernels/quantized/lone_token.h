// For a lone token, storing the units would take as long as multiplying them. So they stay in registers, in an instance
// of this loop for each format. Only scales that lie elsewhere come through the cache.
#pragma once

#include "cpu/kernels/quantized/bands.h"
#include "cpu/kernels/quantized/steps.h"

// The kernel that includes this file defines these. The second says whether x was packed for codes that stay as they
// lie, and the third adds the products of unit number `index` to a total.
FFN_INLINE bool takes_codes(ffn_codes codes);
FFN_INLINE bool keeps_order(ffn_format format, const ffn_weight_view *weight, int64_t k);
FFN_INLINE vec times_lone_token(ffn_unpacking unpacking, const unit *weights, const char *x, int64_t index, vec total);

typedef struct {
  ffn_unpacking unpacking;
  bool scales_elsewhere, as_they_lie;
  const unit *stored;
  const char *x;
  vec *totals;
} lone_token;

FFN_INLINE void visit_unit(void *state, unpacker *unpack, source from, int64_t index, int vector) {
  const lone_token *token = state;
  const unit *stored = &token->stored[index * BAND_VECTORS + vector];
  unit weights;
  if (token->scales_elsewhere) weights.scale[0] = stored->scale[0];
  if (token->scales_elsewhere && token->unpacking.fine) weights.scale[1] = stored->scale[1];
  if (token->unpacking.has_zeros) weights.offset[0] = stored->offset[0];
  if (token->unpacking.has_zeros) weights.zero[0] = stored->zero[0];
  from.as_they_lie = token->as_they_lie;
  unpack(from, &weights);
  const char *x = token->x;
  __asm__ volatile("" : "+r"(x));  // or GCC loads x once for all vectors, only to spill it
  token->totals[vector] = times_lone_token(token->unpacking, &weights, x, index, token->totals[vector]);
}

// All but the last argument are constants.
FFN_INLINE void multiply_lone_token(ffn_format format, unpacker *unpack, bool has_zeros, bool sweeps,
                                    const band_product *p) {
  const bool scales_elsewhere = ffn_row_of(format).scaling >= FFN_WITH_SCALES;
  if (scales_elsewhere) SIMD(ffn_cpu_unpack_scales)(&p->weights);
  vec totals[1][BAND_VECTORS];
  clear_tile(totals, 1);
  lone_token token = {.unpacking = ffn_unpacking_of_format(format),
                      .scales_elsewhere = scales_elsewhere,
                      .as_they_lie = keeps_order(format, p->weights.weight, p->k),
                      .stored = p->weights.units,
                      .x = p->x,
                      .totals = totals[0]};
  token.unpacking.has_zeros = has_zeros;
  visit_units(format, unpack, sweeps, &p->weights, &token);
  p->sums[0] += quad_sums(totals[0]);
}

#define DEFINE_LOOP(NAME, name, CODES, ...)                                           \
  FLAT void lone_token_by_##NAME(const band_product *p) {                             \
    if (takes_codes(FFN_##CODES##_CODES))                                             \
      multiply_lone_token(ffn_format_of(FFN_##NAME), unpack_##name, false, false, p); \
  }
FFN_UNPACKERS(DEFINE_LOOP)

FLAT void lone_token_by_int4_with_zeros(const band_product *p) {
  multiply_lone_token(ffn_format_of(FFN_INT4), unpack_int4, true, false, p);
}

static band_multiplier *lone_token_loop(const ffn_weight_view *weight) {
#define LOOP_CASE(NAME, ...) \
  case FFN_FORMAT_##NAME: return lone_token_by_##NAME;
  if (weight->zeros.data) return lone_token_by_int4_with_zeros;
  switch (weight->format.code) {
    FFN_UNPACKERS(LOOP_CASE)
    default: __builtin_unreachable();
  }
}
