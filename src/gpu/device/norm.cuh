// The arithmetic of a norm, for every kernel that applies one. See core/norm.h.
#pragma once

#include "gpu/device/gate.cuh"

DEVICE float factor_for(const ffn_norm_view &norm, float variance) { return 1 / sqrtf(variance + norm.epsilon); }

template <int COUNT>
DEVICE void apply_norm(const ffn_norm_view &norm, float mean, float factor, const float (&gains)[COUNT],
                       const float (&biases)[COUNT], float (&x)[COUNT]) {
  change_each(x, [&](float value) { return (value - mean) * factor; });
  round_each(norm.step_dtype, x);
  UNROLL
  for (int i = 0; i < COUNT; i++) x[i] = fmaf(x[i], gains[i] + norm.offset, biases[i]);
}
