// Any gate, with its limits and roundings, on a few vectors. Each step has a loop of its own, since the whole chain is
// too long for the processor to overlap with the next.
#pragma once

#include "cpu/kernels/activations.h"

enum { GATE_VECTORS = 8, GATE_COLUMNS = GATE_VECTORS * LANES };

typedef struct {
  vec g[GATE_VECTORS], u[GATE_VECTORS];  // the results replace g, before their last rounding
  vec arguments[GATE_VECTORS];           // alpha · g, which are kept if any is far
  vec held[GATE_VECTORS];
} gate_operands;

FFN_INLINE void apply_limits(ffn_dtype step, ffn_gate gate, gate_operands *o, int count) {
  for (int i = 0; i < count; i++) {
    o->g[i] = vec_round(step, vec_min(vec_splat(gate.gate_limit), o->g[i]));
    o->u[i] = vec_round(step, vec_min(vec_splat(gate.up_limit), vec_max(vec_splat(-gate.up_limit), o->u[i])));
    if (gate.up_offset != 0) o->u[i] = vec_round(step, o->u[i] + vec_splat(gate.up_offset));
  }
}

FFN_INLINE bool any_is_far(ffn_function function, const vec *gates, int count) {
  vec farthest = vec_zero();
  for (int i = 0; i < count; i++) farthest = farther_of(farthest, gates[i]);
  return is_far(function, farthest);
}

FFN_INLINE void find_powers(ffn_function function, bool has_far, const vec *gates, vec *powers, int count) {
  for (int i = 0; i < count; i++) powers[i] = smooth_exponent(function, has_far, gates[i]);
  for (int i = 0; i < count; i++) powers[i] = smooth_power(function, has_far, powers[i]);
}

// A plain gate is then complete. Returns whether any was far.
FFN_INLINE bool activate(ffn_function function, ffn_gate gate, gate_operands *o, int count) {
  const bool has_far = any_is_far(function, o->g, count);
  if (is_smooth(function)) find_powers(function, has_far, o->g, o->held, count);
  for (int i = 0; i < count; i++) {
    const vec power = is_smooth(function) ? o->held[i] : vec_zero();
    if (has_far) o->arguments[i] = o->g[i];
    o->g[i] = plain_gate(function, has_far, o->g[i], power, gate.plain ? o->u[i] : vec_splat(1));
  }
  return has_far;
}

FFN_INLINE vec times(bool may_be_tiny, vec a, vec b) {
  if (may_be_tiny) return vec_multiply_tiny(a, b);
  return a * b;
}

FFN_INLINE vec sigmoid_of(bool has_far, vec g, vec power) {
  if (!has_far) return logistic_of(power, vec_splat(1));
  return vec_multiply_tiny(lifted_factor(FFN_FUNCTION_SILU, g, power), drop_for(FFN_FUNCTION_SILU, g));
}

// g · sigmoid(alpha · g) is three operations in eager PyTorch, so three roundings.
FFN_INLINE bool activate_with_alpha(ffn_dtype step, ffn_gate gate, gate_operands *o, int count) {
  for (int i = 0; i < count; i++) o->arguments[i] = vec_round(step, o->g[i] * vec_splat(gate.alpha));
  const bool has_far = any_is_far(FFN_FUNCTION_SILU, o->arguments, count);
  find_powers(FFN_FUNCTION_SILU, has_far, o->arguments, o->held, count);
  for (int i = 0; i < count; i++) o->held[i] = sigmoid_of(has_far, o->arguments[i], o->held[i]);
  for (int i = 0; i < count; i++) o->g[i] = times(has_far, finite_below(o->g[i]), vec_round(step, o->held[i]));
  return has_far;
}

FFN_INLINE void multiply_by_up(ffn_dtype step, ffn_gate gate, bool has_far, gate_operands *o, int count) {
  for (int i = 0; i < count; i++)
    o->g[i] = times(has_far, vec_round(step, vec_min(vec_splat(gate.activated_limit), o->g[i])), o->u[i]);
}

static void apply_gate(const ffn_gate *gate, gate_operands *o, int count) {
  bool has_far = false;
  if (!gate->plain) WITH_DTYPE(apply_limits, gate->step_dtype, *gate, o, count);
  if (gate->alpha != 1) {
    has_far = WITH_DTYPE(activate_with_alpha, gate->step_dtype, *gate, o, count);
  } else {
    UNROLL
    for (int function = 0; function < FFN_FUNCTION_COUNT; function++)
      if (function == (int)gate->function) has_far = activate(function, *gate, o, count);
  }
  if (!gate->plain) WITH_DTYPE(multiply_by_up, gate->step_dtype, *gate, has_far, o, count);
  if (!has_far || !gate->is_hidden) return;
  for (int i = 0; i < count; i++) o->g[i] = for_hidden_layer(gate->function, o->arguments[i], o->g[i]);
}

// The vectors of one call of apply_gate, if so many columns are left.
FFN_INLINE int gate_vectors_for(int64_t columns) { return (int)ffn_ceil_div(ffn_min(columns, GATE_COLUMNS), LANES); }
