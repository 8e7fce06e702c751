#include "calls.h"

#include <string.h>

// An older ggml lacks it, and must be able to load this library to be told so.
#pragma weak ggml_prec_get_src

// Joins all dimensions but the first into rows, if one stride can walk them.
static bool read_matrix(const struct ggml_tensor *tensor, ffn_matrix *matrix) {
  const ffn_dtype dtype =
      tensor->type == GGML_TYPE_I32 ? FFN_INT32 : ffn_gguf_weight(NULL, tensor->type, 0, 0, 0).dtype;
  const size_t element = ggml_type_size(tensor->type);
  *matrix = ffn_dense_matrix(tensor->data, dtype, 1, tensor->ne[0]);
  for (int i = 1; i < GGML_MAX_DIMS; i++) {
    if (tensor->ne[i] > 1 && matrix->rows == 1) matrix->row_stride = (int64_t)(tensor->nb[i] / element);
    if (tensor->ne[i] > 1 && matrix->rows && tensor->nb[i] != (size_t)(matrix->rows * matrix->row_stride) * element)
      return false;
    matrix->rows *= tensor->ne[i];
  }
  return tensor->nb[0] == element || tensor->ne[0] == 1;
}

// Some rows of a product's weight. ggml's strides count bytes, as ffnkit's do for quantised formats.
static bool read_weight(const struct ggml_tensor *product, int64_t first, int64_t rows, ffn_weight *weight) {
  const struct ggml_tensor *tensor = product->src[0];
  const size_t unit = ggml_is_quantized(tensor->type) ? 1 : ggml_type_size(tensor->type);
  const char *data = tensor->data ? (const char *)tensor->data + (size_t)first * tensor->nb[1] : NULL;
  *weight = ffn_gguf_weight(data, tensor->type, tensor->ne[2], rows, tensor->ne[0]);
  weight->column_stride = (int64_t)(tensor->nb[0] / unit);
  weight->row_stride = (int64_t)(tensor->nb[1] / unit);
  weight->expert_stride = (int64_t)(tensor->nb[2] / unit);
  const bool has_fast_transform = ggml_get_op_params_i32(product, 1) == GGML_HINT_SRC0_IS_HADAMARD;
  return tensor->ne[3] == 1 && !has_fast_transform;
}

// x may have a row for each token, or for each of their choices.
static bool read_input(const struct ggml_tensor *product, ffn_matrix *x, ffn_matrix *ids) {
  return read_matrix(product->src[1], x) && (product->op == GGML_OP_MUL_MAT || read_matrix(product->src[2], ids));
}

// ggml rounds x too, unless the model says that it must not.
static bool may_quantize_x(const struct ggml_tensor *product) {
  const enum ggml_prec least = ggml_prec_get_src(product, 1);
  return least == GGML_PREC_UNDEFINED || least >= GGML_PREC_Q8;
}

// Zero would mean ffnkit's default, and it takes no negative limit.
static bool read_activation(const struct ggml_tensor *glu, ffn_activation *activation) {
  const float alpha = ggml_get_op_params_f32(glu, 2), limit = ggml_get_op_params_f32(glu, 3);
  switch (ggml_get_glu_op(glu)) {
    case GGML_GLU_OP_REGLU: activation->function = FFN_RELU; return true;
    case GGML_GLU_OP_GEGLU: activation->function = FFN_GELU_TANH; return true;
    case GGML_GLU_OP_GEGLU_ERF: activation->function = FFN_GELU; return true;
    case GGML_GLU_OP_GEGLU_QUICK: activation->function = FFN_GELU_QUICK; return true;
    case GGML_GLU_OP_SWIGLU: activation->function = FFN_SILU; return true;
    case GGML_GLU_OP_SWIGLU_CLAMP:
      *activation = (ffn_activation){FFN_SILU, .gate_limit = limit, .up_limit = limit};
      return limit > 0;
    case GGML_GLU_OP_SWIGLU_OAI:
      *activation = (ffn_activation){FFN_SWIGLU_OAI, .alpha = alpha, .gate_limit = limit, .up_limit = limit};
      return limit > 0 && alpha > 0;
    default: return false;
  }
}

glu_half half_of(const struct ggml_tensor *glu, bool is_up) {
  if (glu->src[1]) return (glu_half){glu->src[is_up], 0};
  const bool is_swapped = ggml_get_op_params_i32(glu, 1);
  return (glu_half){glu->src[0], is_up != is_swapped ? glu->ne[0] : 0};
}

static bool read_half(const struct ggml_tensor *glu, bool is_up, ffn_matrix *matrix) {
  const glu_half half = half_of(glu, is_up);
  if (!read_matrix(half.tensor, matrix)) return false;
  if (matrix->data) matrix->data = (char *)matrix->data + (size_t)half.first * half.tensor->nb[0];
  matrix->columns = glu->ne[0];
  return true;
}

static bool call_for_gate(const struct ggml_tensor *glu, kernel_call *call) {
  ffn_act_and_mul_args *args = &call->act_and_mul;
  call->operation = ACT_AND_MUL;
  call->may_quantize_x = false;
  *args = (ffn_act_and_mul_args){.size = sizeof *args};
  return read_activation(glu, &args->activation) && read_half(glu, false, &args->x) &&
         read_half(glu, true, &args->up) && read_matrix(glu, &args->out);
}

static bool call_for_product(const struct ggml_tensor *product, kernel_call *call) {
  ffn_linear_args *args = &call->linear;
  call->operation = LINEAR;
  call->may_quantize_x = may_quantize_x(product);
  *args = (ffn_linear_args){.size = sizeof *args, .weight = &call->weights[0]};
  return read_weight(product, 0, product->ne[0], &call->weights[0]) && read_input(product, &args->x, &args->ids) &&
         read_matrix(product, &args->out);
}

bool call_for_node(const struct ggml_tensor *node, kernel_call *call) {
  if (node->op == GGML_OP_GLU) return call_for_gate(node, call);
  return is_product(node) && call_for_product(node, call);
}

bool call_for_fused_gate(const struct ggml_tensor *glu, glu_half gate, glu_half up, kernel_call *call) {
  ffn_gated_linear_args *args = &call->gated_linear;
  call->operation = GATED_LINEAR;
  call->may_quantize_x = may_quantize_x(gate.tensor) && may_quantize_x(up.tensor);
  *args = (ffn_gated_linear_args){.size = sizeof *args, .gate = &call->weights[0], .up = &call->weights[1]};
  return read_weight(gate.tensor, gate.first, glu->ne[0], &call->weights[0]) &&
         read_weight(up.tensor, up.first, glu->ne[0], &call->weights[1]) &&
         read_input(gate.tensor, &args->x, &args->ids) && read_activation(glu, &args->activation) &&
         read_matrix(glu, &args->out);
}

// ffnkit leaves alone the row of a choice that names no expert, where ggml has zeros.
static void zero_unchosen(const ffn_matrix *ids, int64_t experts, const ffn_matrix *out) {
  for (int64_t slot = 0; slot < ids->rows * ids->columns; slot++) {
    const int32_t id = ((const int32_t *)ids->data)[slot / ids->columns * ids->row_stride + slot % ids->columns];
    if (id < 0 || id >= experts)
      memset((float *)out->data + slot * out->row_stride, 0, (size_t)out->columns * sizeof(float));
  }
}

static ffn_status ask(const kernel_call *call, const ffn_context *context, size_t *bytes) {
  if (call->operation == LINEAR) return ffn_linear_workspace(context, &call->linear, bytes);
  if (call->operation == GATED_LINEAR) return ffn_gated_linear_workspace(context, &call->gated_linear, bytes);
  return ffn_act_and_mul_workspace(context, &call->act_and_mul, bytes);
}

static ffn_status run(const kernel_call *call, const ffn_context *context) {
  if (call->operation == ACT_AND_MUL) return ffn_act_and_mul(context, &call->act_and_mul);
  const bool is_gated = call->operation == GATED_LINEAR;
  const ffn_status status =
      is_gated ? ffn_gated_linear(context, &call->gated_linear) : ffn_linear(context, &call->linear);
  if (status == FFN_OK)
    zero_unchosen(is_gated ? &call->gated_linear.ids : &call->linear.ids, call->weights[0].experts,
                  is_gated ? &call->gated_linear.out : &call->linear.out);
  return status;
}

ffn_status call_invoke(const kernel_call *call, ffn_context context, size_t *bytes) {
  if (call->may_quantize_x) context.flags |= FFN_QUANTIZE_X;
  return bytes ? ask(call, &context, bytes) : run(call, &context);
}
