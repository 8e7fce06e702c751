// Powers of two and the logistic function, on vectors.
#pragma once

#include "core/gate.h"
#include "cpu/simd/simd.h"

FFN_INLINE vec vec_polynomial(vec x, const float *coefficients, int count) {
  vec sum = vec_splat(coefficients[0]);
  UNROLL
  for (int i = 1; i < count; i++) sum = vec_fma(sum, x, vec_splat(coefficients[i]));
  return sum;
}

// 2^(t + shift) for a whole shift, where the result is a normal float. One power beyond, it is infinity or zero. The
// relative error is below 2e-7.
FFN_INLINE vec vec_exp2(vec t, float shift) {
  static const float fraction[] = {0.0013264739F, 0.00967151672F, 0.0555073358F, 0.240222424F, 0.693147004F, 1};
  const vec magic = vec_splat(0x1.8p23F + 127 + shift);  // leaves the biased exponent in the lowest bits
  const vec whole = t + magic;
  return vec_shift_into_exponent(whole) * vec_polynomial(t - (whole - magic), fraction, FFN_COUNT(fraction));
}

// 1 / (1 + 2^t), in three steps. The first stops t where the result becomes exactly 0, and the last multiplies by
// `lift`.
FFN_INLINE vec logistic_exponent(vec t) { return vec_min(vec_splat(128 + FFN_EXP2_SHIFT), vec_max(vec_splat(-60), t)); }
FFN_INLINE vec logistic_power(vec exponent) { return vec_exp2(exponent, -FFN_EXP2_SHIFT); }
FFN_INLINE vec logistic_of(vec power, vec lift) {
  return lift * vec_splat(FFN_EXP2_UNSHIFT) / (vec_splat(FFN_EXP2_UNSHIFT) + power);
}

FFN_INLINE vec vec_logistic(vec t) { return logistic_of(logistic_power(logistic_exponent(t)), vec_splat(1)); }
