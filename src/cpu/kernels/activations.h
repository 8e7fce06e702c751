// The activations on vectors. See core/gate.h for the formulas.
//
// A smooth one is g times a factor, which takes three steps: an exponent, 2 to that power, and the factor itself. Gates
// near zero need nothing more. Far ones need their exponents limited, and very negative ones would give subnormal
// numbers, which Intel's cores take a hundred times as long to multiply. So their factor is lifted by 2^64, and only
// the last product drops it again. A near gate gets the same bits either way, so a kernel decides for many vectors at
// once.
#pragma once

#include <float.h>

#include "cpu/kernels/exponential.h"

FFN_INLINE bool is_smooth(ffn_function function) {
  return function == FFN_FUNCTION_SILU || function == FFN_FUNCTION_GELU || function == FFN_FUNCTION_GELU_TANH;
}

// Gates from this magnitude on are far. The factor of a negative one is below about 2^-80.
FFN_INLINE float far_limit(ffn_function function) {
  return function == FFN_FUNCTION_SILU ? 55.5F : function == FFN_FUNCTION_GELU ? 10.25F : 8.5F;
}

// The largest magnitude, starting from zeros. A NaN is larger than any number.
FFN_INLINE vec farther_of(vec farthest, vec g) { return vec_max_as_integers(farthest, vec_abs(g)); }

FFN_INLINE bool is_far(ffn_function function, vec farthest) {
  return is_smooth(function) && !vec_all_above(vec_splat(far_limit(function)), farthest);
}

FFN_INLINE vec smooth_exponent(ffn_function function, bool has_far, vec g) {
  static const float tail[] = FFN_GELU_TAIL_POLYNOMIAL;
  if (function == FFN_FUNCTION_GELU) {
    // A positive gate's factor has long been 1 at the far limit.
    if (has_far) g = vec_min(vec_splat(far_limit(function)), vec_max(vec_splat(-FFN_GELU_REACH), g));
    return -vec_polynomial(vec_abs(g), tail, FFN_COUNT(tail));
  }
  const vec cubic = vec_fma(g * g, vec_splat(FFN_GELU_TANH_CUBIC), vec_splat(FFN_GELU_TANH_LINEAR));
  const vec exponent = g * (function == FFN_FUNCTION_SILU ? vec_splat(-FFN_LOG2_E) : cubic);
  return has_far ? logistic_exponent(exponent) : exponent;
}

FFN_INLINE vec smooth_power(ffn_function function, bool has_far, vec exponent) {
  return function == FFN_FUNCTION_GELU ? vec_exp2(exponent, has_far ? FFN_EXP2_SHIFT : 0) : logistic_power(exponent);
}

FFN_INLINE vec gelu_factor(vec g, vec tail) { return vec_if_negative(g, tail, vec_splat(1) - tail); }

// Of near gates. Only a smooth function has a `power`.
FFN_INLINE vec vec_silu(vec g, vec power) { return g * logistic_of(power, vec_splat(1)); }
FFN_INLINE vec vec_gelu(vec g, vec power) { return g * gelu_factor(g, power); }
FFN_INLINE vec vec_gelu_tanh(vec g, vec power) { return vec_silu(g, power); }
FFN_INLINE vec vec_relu(vec g, vec power) { return (void)power, vec_max(vec_zero(), g); }
FFN_INLINE vec vec_relu2(vec g, vec power) { return vec_relu(g, power) * vec_relu(g, power); }

FFN_INLINE vec vec_activate(ffn_function function, vec g, vec power) {
#define ACTIVATE(NAME, name) \
  case FFN_FUNCTION_##NAME: return vec_##name(g, power);
  switch (function) { FFN_ACTIVATIONS(ACTIVATE, FFN_SKIP) }
  __builtin_unreachable();
}

FFN_INLINE vec if_below(vec g, float limit, float a, vec b) {
  return vec_if_negative(g - vec_splat(limit), vec_splat(a), b);
}

FFN_INLINE vec lifted_factor(ffn_function function, vec g, vec power) {
  const vec lift = if_below(g, -far_limit(function), 0x1p64F, vec_splat(1));
  if (function != FFN_FUNCTION_GELU) return logistic_of(power, lift);
  return gelu_factor(g, power * (lift * vec_splat(FFN_EXP2_UNSHIFT)));
}

FFN_INLINE vec drop_for(ffn_function function, vec g) {
  return if_below(g, -far_limit(function), 0x1p-64F, vec_splat(1));
}

// -Inf · 0 must be 0.
FFN_INLINE vec finite_below(vec g) { return vec_max(vec_splat(-FLT_MAX), g); }

// function(g) · u
FFN_INLINE vec plain_gate(ffn_function function, bool has_far, vec g, vec power, vec u) {
  if (!has_far) return vec_activate(function, g, power) * u;
  const vec lifted = finite_below(g) * lifted_factor(function, g, power);
  return vec_multiply_tiny(lifted, u * drop_for(function, g));
}

// In a hidden layer, one subnormal number would slow every sum of the next product. So where a very negative gate gives
// a result that is subnormal, or would be after one more product, that is zero.
FFN_INLINE vec for_hidden_layer(ffn_function function, vec g, vec result) {
  const vec smallest = if_below(g, -far_limit(function), 0x1p-120F, vec_zero());
  return vec_if_negative(vec_abs(result) - smallest, vec_zero(), result);
}
