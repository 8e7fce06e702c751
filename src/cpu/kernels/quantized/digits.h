// Splits a lone token's x into planes with no rounding, since a few products of bytes take less time than widening each
// code to a float. A plane holds the next 7 bits of each input, counted from the largest in its run. Most units of a
// 16-bit x need three.
#pragma once

#include "cpu/kernels/quantized/inputs.h"

#ifdef DOT_SIMD
#include "cpu/kernels/quantized/planes.h"

enum {
  FEWEST_DIGITS = 3,
  MOST_DIGITS = DOT_TAKES_WIDE_CODES ? 6 : 4,  // beyond that, floats are faster
  DIGITS_QUADS = MOST_DIGITS * PLANE_QUADS
};

// Without an instruction that adds four products, wide codes and fine scales cost too much in each plane.
FFN_INLINE bool takes_digits(ffn_unpacking u) {
  if (u.codes != FFN_NARROW_CODES && u.codes != FFN_WIDE_CODES) return false;
  return DOT_TAKES_WIDE_CODES || (u.codes == FFN_NARROW_CODES && !u.fine);
}

FFN_INLINE bool any_lane(words v) {
  uint32_t any = 0;
  UNROLL
  for (int i = 0; i < LANES; i++) any |= v[i];
  return any;
}

// All ones in each quad that has a bit set.
FFN_INLINE words any_in_quad(words v) {
  v |= (words)vec_swap((vec)v, 1);
  v |= (words)vec_swap((vec)v, 2);
  return (words)(v != 0);
}

// Writes planes from quad `first` on, and returns their number for each unit; or 0 if so many cannot hold it.
static words store_digits(const unit_of_x *x, const ffn_unpacking *unpacking, int first) {
  const words in_range = (words)(x->largest > 0x1p-64F) & (words)(x->largest < 0x1p64F);
  const words suits = ~any_in_quad(~(in_range | (words)(x->largest == 0)));
  vec scale = (vec)words_select(in_range, (words)x->largest & 0x7f800000U, (words)vec_splat(1)) * vec_splat(0x1p-6F);
  vec rest[32];
  for (int i = 0; i < 32; i++) rest[i] = (vec)((words)x->at[i] & suits);

  words counts = {0}, unfinished = ~(words){0};
  for (int plane = 0; plane < MOST_DIGITS && any_lane(unfinished); plane++, scale *= vec_splat(0x1p-7F)) {
    const vec inverse = vec_splat(1) / scale;
    signed_words digits[32];
    words left = {0};
    for (int i = 0; i < 32; i++) {
      digits[i] = __builtin_convertvector(rest[i] * inverse, signed_words);
      rest[i] = vec_fma(floats_of((words)digits[i]), -scale, rest[i]);
      left |= (words)rest[i];
    }
    store_plane(x, unpacking, first + plane * PLANE_QUADS, digits, scale, false);
    counts += unfinished & 1;
    if (plane + 1 >= FEWEST_DIGITS) unfinished = any_in_quad(left << 1);
  }
  return counts & suits & ~unfinished;
}

FFN_INLINE vec add_digits(ffn_unpacking u, const unit *weights, const char *planes, uint32_t count, vec total) {
  vec sum = add_lone_planes(u, weights, planes, FEWEST_DIGITS, vec_splat(-0.0F));
#pragma GCC unroll 1
  for (uint32_t plane = FEWEST_DIGITS; plane < count; plane++)
    sum = add_lone_planes(u, weights, planes + plane * bytes_of_quads(true, PLANE_QUADS), 1, sum);
  return total + sum;
}

#else
#define DOT_SIMD SIMD
enum { DIGITS_QUADS = 0 };
#define takes_digits(unpacking) false
#define store_digits(x, unpacking, first) ((words){0})
#define add_digits(u, weights, planes, count, total) total
#endif
