// Splits a lone token's x into planes with no rounding, since a few products of bytes take less time than widening each
// code to a float. A plane holds the next 7 bits of each input, counted from the largest in its run. Most units of a
// 16-bit x need three.
#pragma once

#include "cpu/kernels/quantized/inputs.h"

#ifdef DOT_SIMD
#include "cpu/kernels/quantized/planes.h"

enum {
  MOST_DIGITS = DOT_TAKES_WIDE_CODES ? 6 : 4,
  DIGITS_QUADS = MOST_DIGITS * PLANE_QUADS
};  // beyond that, floats are faster

// Without an instruction that adds four products, wide codes and fine scales cost too much in each plane.
FFN_INLINE bool takes_digits(ffn_unpacking u) {
  if (u.codes != FFN_NARROW_CODES && u.codes != FFN_WIDE_CODES) return false;
  return DOT_TAKES_WIDE_CODES || (u.codes == FFN_NARROW_CODES && !u.fine);
}

// A lone token is the same in every quad.
FFN_INLINE bool any_lane(words v) { return v[0] | v[1] | v[2] | v[3]; }

// Writes planes from quad `first` on, and returns their number; or 0 if so many cannot hold x.
static uint32_t store_digits(const unit_of_x *x, const ffn_unpacking *unpacking, int first) {
  const words is_zero = (words)(x->largest == 0);
  const words in_range = (words)(x->largest > 0x1p-64F) & (words)(x->largest < 0x1p64F);
  if (any_lane(~(in_range | is_zero))) return 0;

  vec scale = (vec)words_select(is_zero, (words)vec_splat(1), (words)x->largest & 0x7f800000U) * vec_splat(0x1p-6F);
  vec rest[32];
  memcpy(rest, x->at, sizeof rest);
  for (int plane = 0; plane < MOST_DIGITS; plane++, scale *= vec_splat(0x1p-7F)) {
    const vec inverse = vec_splat(1) / scale;
    signed_words digits[32];
    words left = {0};
    for (int i = 0; i < 32; i++) {
      digits[i] = __builtin_convertvector(rest[i] * inverse, signed_words);
      rest[i] = vec_fma(floats_of((words)digits[i]), -scale, rest[i]);
      left |= (words)rest[i];
    }
    store_plane(x, unpacking, first + plane * PLANE_QUADS, digits, scale);
    if (!any_lane(left << 1)) return (uint32_t)plane + 1;
  }
  return 0;
}

FFN_INLINE vec add_digits(ffn_unpacking u, const unit *weights, const char *planes, uint32_t count, vec total) {
  vec sum = vec_zero();
#pragma GCC unroll 1
  do {
    sum = add_lone_plane(u, weights, planes, sum);
    planes += bytes_of_quads(true, PLANE_QUADS);
  } while (--count);
  return total + sum;
}

#else
#define DOT_SIMD SIMD
enum { DIGITS_QUADS = 0 };
#define takes_digits(unpacking) false
#define store_digits(x, unpacking, first) 0U
#define add_digits(u, weights, planes, count, total) total
#endif
