// The gate on vectors. See core/gate.h for the formulas.
#pragma once

#include <float.h>

#include "core/gate.h"
#include "cpu/simd/simd.h"

FFN_INLINE vec vec_polynomial(vec x, const float *coefficients, int count) {
  vec sum = vec_splat(coefficients[0]);
  UNROLL
  for (int i = 1; i < count; i++) sum = vec_fma(sum, x, vec_splat(coefficients[i]));
  return sum;
}

// 2^(t + shift) for a whole shift, where the result is a normal float, or one power beyond. The relative error is below
// 2e-7.
FFN_INLINE vec vec_exp2(vec t, float shift) {
  static const float fraction[] = {0.0013264739F, 0.00967151672F, 0.0555073358F, 0.240222424F, 0.693147004F, 1};
  const vec magic = vec_splat(0x1.8p23F + 127 + shift);  // leaves the biased exponent in the lowest bits
  const vec whole = t + magic;
  return vec_shift_into_exponent(whole) * vec_polynomial(t - (whole - magic), fraction, FFN_COUNT(fraction));
}

// Intel's cores take a hundred times as long over a result that underflows. So exponents stop just where vec_exp2 gives
// infinity or zero, and a very negative gate gets a factor of exactly zero.
#define INFINITE_EXPONENT (128 + FFN_EXP2_SHIFT)
#define GELU_ZERO_REACH 14.65F

// 1 / (1 + 2^t), in three steps.
FFN_INLINE vec logistic_exponent(vec t) { return vec_min(vec_splat(INFINITE_EXPONENT), vec_max(vec_splat(-60), t)); }
FFN_INLINE vec logistic_power(vec exponent) { return vec_exp2(exponent, -FFN_EXP2_SHIFT); }
FFN_INLINE vec logistic_of(vec power) { return vec_splat(FFN_EXP2_UNSHIFT) / (vec_splat(FFN_EXP2_UNSHIFT) + power); }
FFN_INLINE vec vec_logistic(vec t) { return logistic_of(logistic_power(logistic_exponent(t))); }

FFN_INLINE vec vec_scale_gate(vec g, vec factor) {
  return vec_max(vec_splat(-FLT_MAX), g) * factor;  // -Inf · 0 must be 0
}

// A smooth function takes three steps: an exponent, 2 to that power, and the result.
FFN_INLINE bool is_smooth(ffn_function function) {
  return function == FFN_FUNCTION_SILU || function == FFN_FUNCTION_GELU || function == FFN_FUNCTION_GELU_TANH;
}

FFN_INLINE vec smooth_exponent(ffn_function function, vec g) {
  static const float tail[] = FFN_GELU_TAIL_POLYNOMIAL;
  if (function == FFN_FUNCTION_GELU)
    return -vec_polynomial(vec_min(vec_splat(GELU_ZERO_REACH), vec_abs(g)), tail, FFN_COUNT(tail));
  if (function == FFN_FUNCTION_SILU) return logistic_exponent(g * vec_splat(-FFN_LOG2_E));
  return logistic_exponent(g * vec_fma(g * g, vec_splat(FFN_GELU_TANH_CUBIC), vec_splat(FFN_GELU_TANH_LINEAR)));
}

FFN_INLINE vec smooth_power(ffn_function function, vec exponent) {
  return function == FFN_FUNCTION_GELU ? vec_exp2(exponent, FFN_EXP2_SHIFT + 1) : logistic_power(exponent);
}

FFN_INLINE vec smooth_result(ffn_function function, vec g, vec power) {
  if (function != FFN_FUNCTION_GELU) return vec_scale_gate(g, logistic_of(power));
  const vec tail = power * vec_splat(FFN_EXP2_UNSHIFT / 2);
  return vec_scale_gate(g, vec_if_negative(g, tail, vec_splat(1) - tail));
}

FFN_INLINE vec smooth(ffn_function function, vec g) {
  return smooth_result(function, g, smooth_power(function, smooth_exponent(function, g)));
}

FFN_INLINE vec vec_silu(vec g) { return smooth(FFN_FUNCTION_SILU, g); }
FFN_INLINE vec vec_gelu(vec g) { return smooth(FFN_FUNCTION_GELU, g); }
FFN_INLINE vec vec_gelu_tanh(vec g) { return smooth(FFN_FUNCTION_GELU_TANH, g); }
FFN_INLINE vec vec_relu(vec g) { return vec_max(vec_zero(), g); }
FFN_INLINE vec vec_relu2(vec g) { return vec_relu(g) * vec_relu(g); }

FFN_INLINE vec vec_activate(ffn_function function, vec g) {
#define ACTIVATE(NAME, name) \
  case FFN_FUNCTION_##NAME: return vec_##name(g);
  switch (function) { FFN_ACTIVATIONS(ACTIVATE, FFN_SKIP) }
  __builtin_unreachable();
}

// The gate's result, before its last rounding to dtype.
FFN_INLINE vec vec_gate(const ffn_gate *gate, vec g, vec u) {
  if (gate->plain) return vec_activate(gate->function, g) * u;

  const ffn_dtype step = gate->step_dtype;
  g = vec_round(step, vec_min(vec_splat(gate->gate_limit), g));
  u = vec_round(step, vec_min(vec_splat(gate->up_limit), vec_max(vec_splat(-gate->up_limit), u)));
  if (gate->up_offset != 0) u = vec_round(step, u + vec_splat(gate->up_offset));
  if (gate->alpha == 1) {
    g = vec_activate(gate->function, g);
  } else {  // three operations in eager PyTorch, so three roundings
    const vec scaled = vec_round(step, g * vec_splat(gate->alpha));
    g = vec_scale_gate(g, vec_round(step, vec_logistic(scaled * vec_splat(-FFN_LOG2_E))));
  }
  return vec_round(step, vec_min(vec_splat(gate->activated_limit), g)) * u;
}
