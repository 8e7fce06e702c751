// The table of activations. The checks, the names, Python, the benchmark and the tests all follow from it.
#pragma once

#include "ffnkit.h"

// FFN_##NAME is each one's constant in ffnkit.h.
//
// FUNCTION(NAME, name) needs three formulas, and does not compile without them: vec_##name in
// cpu/kernels/activations.h, name##_of in gpu/device/gate.cuh and exact_##name in reference/operations.c. The wgmma
// kernel compiles each for every sum in a thread's registers, which takes time.
//
// PRESET(NAME, name, FUNCTION, alpha, gate_limit, up_limit, up_offset) is a function with other defaults.
#define FFN_ACTIVATIONS(FUNCTION, PRESET)               \
  FUNCTION(SILU, silu)                                  \
  FUNCTION(GELU, gelu)                                  \
  FUNCTION(GELU_TANH, gelu_tanh)                        \
  FUNCTION(RELU, relu)                                  \
  PRESET(SWIGLU_OAI, swiglu_oai, SILU, 1.702F, 7, 7, 1) \
  FUNCTION(RELU2, relu2)                                \
  PRESET(GELU_QUICK, gelu_quick, SILU, 1.702F, 0, 0, 0)

#define FFN_SKIP(...)

#define FFN_FUNCTION_CODE(NAME, name) FFN_FUNCTION_##NAME,
typedef enum { FFN_ACTIVATIONS(FFN_FUNCTION_CODE, FFN_SKIP) } ffn_function;

#define FFN_PLUS_ONE(...) +1  // NOLINT(bugprone-macro-parentheses)
enum {
  FFN_FUNCTION_COUNT = 0 FFN_ACTIVATIONS(FFN_PLUS_ONE, FFN_SKIP),
  FFN_ACTIVATION_COUNT = 0 FFN_ACTIVATIONS(FFN_PLUS_ONE, FFN_PLUS_ONE),
};

typedef struct {
  const char *name;
  ffn_function function;
  ffn_activation defaults;  // for the fields that are left at zero; its function is never a preset
} ffn_activation_row;

// NULL for a value that is no activation.
const ffn_activation_row *ffn_find_activation(int32_t constant);
