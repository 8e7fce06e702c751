// The gate on the GPU. See core/gate.h for the formulas.
#pragma once

#include <float.h>

#include "core/gate.h"
#include "gpu/device/elements.cuh"

// Unlike fmaxf and fminf, these keep a NaN.
DEVICE float at_least(float limit, float value) { return value < limit ? limit : value; }
DEVICE float at_most(float limit, float value) { return value > limit ? limit : value; }

// 1 / (1 + 2^t) from t / 2. Squaring reaches beyond the range of exp2 without the rounding of adding a shift to t.
DEVICE float logistic_of_half(float half_t) {
  const float root = fast_exp2(fminf(half_t, 79));
  return FFN_EXP2_UNSHIFT * fast_reciprocal(fmaf(root * FFN_EXP2_UNSHIFT, root, FFN_EXP2_UNSHIFT));
}

DEVICE float normal_cdf(float g) {
  constexpr float exponent[] = FFN_GELU_TAIL_POLYNOMIAL;
  const float distance = fminf(fabsf(g), FFN_GELU_REACH);
  float half_p = exponent[0] / 2;
  UNROLL
  for (int i = 1; i < FFN_COUNT(exponent); i++) half_p = fmaf(half_p, distance, exponent[i] / 2);
  const float root = fast_exp2(-half_p);
  return g < 0 ? root * root : fmaf(-root, root, 1);
}

DEVICE float scale_gate(float g, float factor) {
  return at_least(-FLT_MAX, g) * factor;  // -Inf · 0 must be 0
}

DEVICE float silu_of(float g) { return scale_gate(g, logistic_of_half(g * (-FFN_LOG2_E / 2))); }
DEVICE float gelu_of(float g) { return scale_gate(g, normal_cdf(g)); }
DEVICE float gelu_tanh_of(float g) {
  return scale_gate(g, logistic_of_half(g * fmaf(g * g, FFN_GELU_TANH_CUBIC / 2, FFN_GELU_TANH_LINEAR / 2)));
}
DEVICE float relu_of(float g) { return at_least(0, g); }
DEVICE float relu2_of(float g) { return relu_of(g) * relu_of(g); }

DEVICE float activate(ffn_function function, float g) {
#define ACTIVATE(NAME, name, common) \
  case FFN_FUNCTION_##NAME: return name##_of(g);
  switch (function) { FFN_ACTIVATIONS(ACTIVATE, FFN_SKIP) }
  __builtin_unreachable();
}

// The gate's result, before its last rounding.
DEVICE float apply_gate(const ffn_gate &gate, float g, float u) {
  if (gate.plain) return activate(gate.function, g) * u;

  const ffn_dtype step = gate.step_dtype;
  g = round_to(step, at_most(gate.gate_limit, g));
  u = round_to(step, at_most(gate.up_limit, at_least(-gate.up_limit, u)));
  if (gate.up_offset != 0) u = round_to(step, u + gate.up_offset);
  if (gate.alpha == 1)
    g = activate(gate.function, g);
  else  // three operations in eager PyTorch, so three roundings
    g = scale_gate(g, round_to(step, logistic_of_half(round_to(step, g * gate.alpha) * (-FFN_LOG2_E / 2))));
  return round_to(step, at_most(gate.activated_limit, g)) * u;
}
