// The gate with its defaults filled in, and the constants that both devices evaluate it with.
//
// Every smooth activation is g times a factor between 0 and 1. That factor reaches 2^-150 before a bfloat16 result
// rounds to zero, which is below float32's normal range, so powers of two are computed with a shift of FFN_EXP2_SHIFT.
#pragma once

#include "common.h"
#include "core/activations.h"

typedef struct {
  ffn_function function;
  ffn_dtype step_dtype;  // that each step is rounded to: float32, unless the rounding is stepwise
  bool plain;            // function(g) * u and nothing else
  bool is_hidden;        // only the next product sees the result
  float alpha, gate_limit, activated_limit, up_limit, up_offset;
} ffn_gate;

#define FFN_LOG2_E 1.44269504F
#define FFN_EXP2_SHIFT 32.0F
#define FFN_EXP2_UNSHIFT 0x1p-32F

// gelu_tanh(g) = g / (1 + 2^(g * (LINEAR + CUBIC * g²)))
#define FFN_GELU_TANH_LINEAR (-2.30220820F)
#define FFN_GELU_TANH_CUBIC (-0.102943240F)

// The normal distribution's tail is 2^-p(a) for a from 0 to the reach, where it underflows. These are p's coefficients,
// highest first: a minimax fit with an error below 1e-7, and below 0.1% of the tail.
#define FFN_GELU_REACH 14.6F
#define FFN_GELU_TAIL_POLYNOMIAL                                                                           \
  {                                                                                                        \
    -8.81576062e-11F, 6.17221163e-09F, -1.8043751e-07F, 2.81622738e-06F, -2.41505859e-05F, 8.5596228e-05F, \
        0.000420489901F, -0.00746355811F, 0.0527769439F, 0.459120929F, 1.15111375F, 1.0F                   \
  }
