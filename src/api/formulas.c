#include "api/formulas.h"

#include <math.h>

static void check_rounding(ffn_call *call, ffn_rounding rounding) {
  if (rounding != FFN_ROUND_ONCE && rounding != FFN_ROUND_STEPWISE)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "rounding: expected FFN_ROUND_ONCE or FFN_ROUND_STEPWISE, got %d",
                  rounding);
}

static float positive_or(ffn_call *call, const char *field, float value, float preset, float fallback) {
  if (!(value >= 0))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "activation.%s: expected a positive number, got %g", field, value);
  return value != 0 ? value : preset != 0 ? preset : fallback;
}

ffn_gate ffn_check_gate(ffn_call *call, const ffn_activation *activation, ffn_rounding rounding, ffn_dtype dtype) {
  const ffn_activation_row *row = ffn_find_activation(activation->function);
  if (!row) {
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "activation.function: expected FFN_SILU or another up to %d, got %d",
                  FFN_ACTIVATION_COUNT - 1, activation->function);
    return (ffn_gate){0};
  }
  const ffn_activation *preset = &row->defaults;
  ffn_gate gate = {
      .function = row->function,
      .step_dtype = rounding == FFN_ROUND_STEPWISE ? dtype : FFN_FLOAT32,
      .alpha = positive_or(call, "alpha", activation->alpha, preset->alpha, 1),
      .gate_limit = positive_or(call, "gate_limit", activation->gate_limit, preset->gate_limit, INFINITY),
      .activated_limit =
          positive_or(call, "activated_limit", activation->activated_limit, preset->activated_limit, INFINITY),
      .up_limit = positive_or(call, "up_limit", activation->up_limit, preset->up_limit, INFINITY),
      .up_offset = activation->up_offset != 0 ? activation->up_offset : preset->up_offset,
  };
  gate.plain = rounding != FFN_ROUND_STEPWISE && gate.alpha == 1 && gate.up_offset == 0 && isinf(gate.gate_limit) &&
               isinf(gate.activated_limit) && isinf(gate.up_limit);

  if (isinf(gate.alpha) || (gate.function != FFN_FUNCTION_SILU && gate.alpha != 1))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "activation.alpha: expected a finite number, and only with silu, got %g",
                  gate.alpha);
  if (!isfinite(gate.up_offset))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "activation.up_offset: expected a finite number, got %g", gate.up_offset);
  check_rounding(call, rounding);
  return gate;
}

ffn_gate ffn_check_activation(ffn_call *call, const ffn_activation *activation, ffn_rounding rounding,
                              ffn_dtype dtype) {
  const ffn_gate gate = ffn_check_gate(call, activation, rounding, dtype);
  if (!isinf(gate.up_limit) || gate.up_offset != 0)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "activation: expected no up_limit or up_offset in a layer without a gate");
  return gate;
}

static ffn_addend read_vector(ffn_call *call, const char *name, const ffn_weight *vector, int64_t length) {
  return vector ? ffn_read_bias(call, name, vector, 0, length, FFN_ANY_DTYPE) : (ffn_addend){0};
}

ffn_norm_view ffn_read_norm(ffn_call *call, const ffn_norm *given, ffn_rounding rounding, ffn_dtype dtype,
                            int64_t length) {
  check_rounding(call, rounding);
  if (!given) return (ffn_norm_view){0};
  ffn_norm norm;
  ffn_call_read(call, "norm", given, &norm, sizeof norm, FFN_SIZE_THROUGH(ffn_norm, offset));
  if (norm.kind != FFN_RMS_NORM && norm.kind != FFN_LAYER_NORM)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "norm.kind: expected FFN_RMS_NORM or FFN_LAYER_NORM, got %d", norm.kind);
  if (norm.epsilon < 0)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "norm.epsilon: expected 0 or more, got %g", norm.epsilon);
  if (norm.offset != 0 && !norm.weight)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "norm.offset: expected 0, since there is no weight, got %g", norm.offset);

  const bool rounds_twice = rounding == FFN_ROUND_STEPWISE && norm.kind == FFN_RMS_NORM && norm.offset == 0;
  ffn_norm_view view = {
      .is_present = true, .centres = norm.kind == FFN_LAYER_NORM, .step_dtype = rounds_twice ? dtype : FFN_FLOAT32};
  view.epsilon = ffn_read_factor(call, "norm.epsilon", norm.epsilon, 1e-6F);
  view.offset = ffn_read_factor(call, "norm.offset", norm.offset, 0);
  view.gain = read_vector(call, "norm.weight", norm.weight, length);
  view.bias = read_vector(call, "norm.bias", norm.bias, length);
  return view;
}
