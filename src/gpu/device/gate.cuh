// The gate on the GPU. See core/gate.h for the formulas.
#pragma once

#include <float.h>

#include "core/gate.h"
#include "gpu/device/elements.cuh"

// Unlike fmaxf and fminf, these keep a NaN. The limit is not zero.
#if __CUDA_ARCH__ >= 800
DEVICE float at_least(float limit, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

DEVICE float at_most(float limit, float value) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}
#else
DEVICE float at_least(float limit, float value) { return value < limit ? limit : value; }
DEVICE float at_most(float limit, float value) { return value > limit ? limit : value; }
#endif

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
DEVICE float relu_of(float g) { return g < 0 ? 0 : g; }
DEVICE float relu2_of(float g) { return relu_of(g) * relu_of(g); }

template <ffn_function FUNCTION>
DEVICE float activate(float g) {
#define ACTIVATE(NAME, name) \
  if constexpr (FUNCTION == FFN_FUNCTION_##NAME) g = name##_of(g);
  FFN_ACTIVATIONS(ACTIVATE, FFN_SKIP)
  return g;
}

// The rest works on a thread's values in place, one option after another, so that an option not taken costs them all
// one branch. Values beyond the first `wanted` may be left out.
template <int COUNT, class Visit>
DEVICE void for_each_wanted(int wanted, Visit visit) {
  constexpr int TOGETHER = 16;  // enough to hide the latency of each other's instructions
  UNROLL
  for (int i = 0; i < COUNT; i++) {
    if (i > 0 && i % TOGETHER == 0 && i >= wanted) break;
    visit(i);
  }
}

template <int COUNT, class Change>
DEVICE void change_each(float (&values)[COUNT], Change change, int wanted = COUNT) {
  for_each_wanted<COUNT>(wanted, [&](int i) { values[i] = change(values[i]); });
}

template <int COUNT>
DEVICE void round_each(ffn_dtype dtype, float (&values)[COUNT]) {
  if (dtype == FFN_FLOAT32) return;
  UNROLL
  for (int i = 0; i + 1 < COUNT; i += 2) {
    const uint32_t pair = narrow_pair(dtype, values[i], values[i + 1]);
    values[i] = widen(dtype, pair);
    values[i + 1] = widen(dtype, pair >> 16);
  }
  if (COUNT % 2) values[COUNT - 1] = round_to(dtype, values[COUNT - 1]);
}

template <int COUNT>
DEVICE void limit_and_round(float limit, ffn_dtype step, float (&values)[COUNT]) {
  if (limit <= FLT_MAX) change_each(values, [&](float value) { return at_most(limit, value); });
  round_each(step, values);
}

// With an alpha it is three operations in eager PyTorch, so three roundings; the caller makes the last.
template <int COUNT>
DEVICE void apply_silu(const ffn_gate &gate, float (&values)[COUNT], int wanted) {
  const auto rounded_to = [&](ffn_dtype step) INLINED {
    const auto silu = [&](float g) {
      return scale_gate(g, round_to(step, logistic_of_half(round_to(step, g * gate.alpha) * (-FFN_LOG2_E / 2))));
    };
    change_each(values, silu, wanted);
  };
  // A branch for each value would keep them from overlapping.
  if (gate.alpha == 1 || gate.step_dtype == FFN_FLOAT32)
    rounded_to(FFN_FLOAT32);
  else
    rounded_to(gate.step_dtype);
}

// The gate's result is the product of two factors. This makes the first from g.
template <int COUNT>
DEVICE void make_gate_factors(const ffn_gate &gate, float (&g)[COUNT], int wanted = COUNT) {
  if (!gate.plain) limit_and_round(gate.gate_limit, gate.step_dtype, g);
  with_constant<0, FFN_FUNCTION_COUNT - 1>(gate.function, [&](auto known) {
    constexpr ffn_function FUNCTION = (ffn_function) decltype(known)::value;
    if constexpr (FUNCTION == FFN_FUNCTION_SILU)
      apply_silu(gate, g, wanted);
    else
      change_each(
          g, [](float value) { return activate<FUNCTION>(value); }, wanted);
  });
  if (!gate.plain) limit_and_round(gate.activated_limit, gate.step_dtype, g);
}

template <int COUNT>
DEVICE void make_up_factors(const ffn_gate &gate, float (&u)[COUNT]) {
  if (gate.plain) return;
  if (gate.up_limit <= FLT_MAX)
    change_each(u, [&](float value) { return at_most(gate.up_limit, at_least(-gate.up_limit, value)); });
  round_each(gate.step_dtype, u);
  if (gate.up_offset == 0) return;
  change_each(u, [&](float value) { return value + gate.up_offset; });
  round_each(gate.step_dtype, u);
}

// Most models' gate, which takes a short cut.
DEVICE bool is_swiglu(const ffn_gate &gate) { return gate.plain && gate.function == FFN_FUNCTION_SILU; }

template <int COUNT>
DEVICE void apply_swiglu(float (&g)[COUNT], const float (&u)[COUNT], int wanted = COUNT) {
  for_each_wanted<COUNT>(wanted, [&](int i) { g[i] = silu_of(g[i]) * u[i]; });
}

// Leaves in g the gate's results, before their last rounding.
template <int COUNT>
DEVICE void apply_gate(const ffn_gate &gate, float (&g)[COUNT], float (&u)[COUNT]) {
  if (is_swiglu(gate)) return apply_swiglu(g, u);
  make_gate_factors(gate, g);
  make_up_factors(gate, u);
  UNROLL
  for (int i = 0; i < COUNT; i++) g[i] *= u[i];
}

// The same, but without a pair `u` is left alone, and counts as 1.
template <int COUNT>
DEVICE void activate_half(const ffn_gate &gate, bool paired, float (&g)[COUNT], float (&u)[COUNT], int wanted = COUNT) {
  make_gate_factors(gate, g, wanted);
  if (paired) {
    make_up_factors(gate, u);
    UNROLL
    for (int i = 0; i < COUNT; i++) g[i] *= u[i];
  } else if (!gate.plain) {
    float one[] = {1};
    make_up_factors(gate, one);
    change_each(g, [&](float factor) { return factor * one[0]; });
  }
}

DEVICE float apply_gate(const ffn_gate &gate, float g, float u) {
  float gates[] = {g}, ups[] = {u};
  apply_gate(gate, gates, ups);
  return gates[0];
}
