// ggml's nodes as calls of ffnkit. What ffnkit refuses is not checked again here.
#pragma once

#include "ffnkit.h"
#include "ggml-impl.h"

// The arguments point into this struct, so it cannot be moved.
typedef struct {
  enum { LINEAR, GATED_LINEAR, ACT_AND_MUL } operation;
  bool may_quantize_x;
  ffn_weight weights[2];
  union {
    ffn_linear_args linear;
    ffn_gated_linear_args gated_linear;
    ffn_act_and_mul_args act_and_mul;
  };
} kernel_call;

static inline bool is_product(const struct ggml_tensor *node) {
  return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

// A GLU's gate or up: as many columns of a tensor as the GLU has, from `first` on.
typedef struct {
  const struct ggml_tensor *tensor;
  int64_t first;
} glu_half;

glu_half half_of(const struct ggml_tensor *glu, bool is_up);

// These return false if the arguments cannot describe the nodes. In the second, the halves are those of products of one
// x, which are not computed.
bool call_for_node(const struct ggml_tensor *node, kernel_call *call);
bool call_for_fused_gate(const struct ggml_tensor *glu, glu_half gate, glu_half up, kernel_call *call);

// Runs the call or, given `bytes`, asks for the size of its workspace.
ffn_status call_invoke(const kernel_call *call, ffn_context context, size_t *bytes);
