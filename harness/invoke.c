// Calls the library on a problem.
#include "harness/problem.h"
#include "harness/quantized.h"

static void *device_address(const problem *p, role which) {
  const tensor *t = &p->tensors[which];
  return t->rows && t->columns && !problem_is_quantized(p, which)
             ? p->buffers[t->home].data + t->offset * element_bytes(t->dtype)
             : NULL;
}

static ffn_matrix matrix_of(const problem *p, role which, bool transposed) {
  const tensor *t = &p->tensors[which];
  return transposed ? (ffn_matrix){device_address(p, which), t->dtype, 0, t->columns, t->rows, t->column_stride}
                    : (ffn_matrix){device_address(p, which), t->dtype, 0, t->rows, t->columns, t->row_stride};
}

void problem_fill_arguments(const problem *p, problem_arguments *a) {
  const problem_spec *s = &p->spec;
  const ffn_weight *w[ROLE_COUNT];
  for (role which = X; which < ROLE_COUNT; which++) {
    const tensor *t = &p->tensors[which];
    w[which] = t->dtype ? &a->weights[which] : NULL;
    if (problem_is_quantized(p, which)) {
      a->weights[which] = quantized_for_library(p, which);
      continue;
    }
    a->weights[which] = ffn_dense_weight(device_address(p, which), t->dtype, t->rows, t->columns);
    a->weights[which].row_stride = t->row_stride;
    a->weights[which].column_stride = t->column_stride;
    a->weights[which].experts = t->experts;
    a->weights[which].expert_stride = t->expert_stride;
  }
  const ffn_matrix x = matrix_of(p, X, s->transpose_a), out = matrix_of(p, OUT, false);
  const bool b_is_k_by_n = s->layout == LAYOUT_TRANSPOSED;
  a->op = s->op;
  a->quantize_x = s->x_rounding != X_KEPT;
  a->linear = (ffn_linear_args){sizeof a->linear, 0, x, w[GATE], w[GATE_ADDEND], out};
  a->gated_linear = (ffn_gated_linear_args){sizeof a->gated_linear, s->rounding,   x,  w[GATE], w[UP], w[GATE_ADDEND],
                                            w[UP_ADDEND],           s->activation, out};
  a->mlp = (ffn_mlp_args){sizeof a->mlp,  s->rounding,   x,  w[GATE], w[UP], w[DOWN], w[GATE_ADDEND], w[UP_ADDEND],
                          w[DOWN_ADDEND], s->activation, out};
  a->act_and_mul = (ffn_act_and_mul_args){sizeof a->act_and_mul,           s->rounding, x,  s->activation,
                                          s->layout == LAYOUT_INTERLEAVED, 0,           out};
  a->gemm = (ffn_gemm_args){.size = sizeof a->gemm,
                            .transpose = (s->transpose_a ? FFN_TRANSPOSE_A : 0) | (b_is_k_by_n ? 0 : FFN_TRANSPOSE_B),
                            .a = x,
                            .b = matrix_of(p, GATE, b_is_k_by_n),
                            .c = s->in_place ? out : matrix_of(p, GATE_ADDEND, false),
                            .alpha = s->alpha,
                            .beta = s->beta,
                            .out = out};

  const ffn_matrix ids = matrix_of(p, IDS, false), rows = matrix_of(p, X, false);
  a->grouped_linear = (ffn_grouped_linear_args){sizeof a->grouped_linear,    0,  x, w[GATE], w[GATE_ADDEND], ids,
                                                matrix_of(p, COUNTS, false), out};
  a->moe = (ffn_moe_args){sizeof a->moe,
                          s->rounding,
                          x,
                          w[GATE],
                          w[UP],
                          w[DOWN],
                          w[GATE_ADDEND],
                          w[UP_ADDEND],
                          w[DOWN_ADDEND],
                          s->activation,
                          ids,
                          matrix_of(p, WEIGHTS, false),
                          out};
  a->route = (ffn_route_args){sizeof a->route,
                              s->scoring,
                              x,
                              w[GATE_ADDEND],
                              s->groups,
                              s->top_groups,
                              s->group_scoring,
                              s->renormalize,
                              s->alpha,
                              0,
                              out,
                              ids};
  a->hadamard = (ffn_hadamard_args){sizeof a->hadamard,
                                    s->family,
                                    s->in_place ? out : rows,
                                    s->alpha,
                                    s->transpose_a,
                                    s->block,
                                    s->forces_order ? s->order : 0,
                                    w[GATE],
                                    out};
}

ffn_status operation_invoke(operation op, const ffn_context *context, const void *args, size_t *bytes) {
#define INVOKE(name) bytes ? ffn_##name##_workspace(context, args, bytes) : ffn_##name(context, args)
  switch (op) {
    case OP_LINEAR: return INVOKE(linear);
    case OP_GATED_LINEAR: return INVOKE(gated_linear);
    case OP_MLP: return INVOKE(mlp);
    case OP_GEMM: return INVOKE(gemm);
    case OP_ACT_AND_MUL: return INVOKE(act_and_mul);
    case OP_GROUPED_LINEAR: return INVOKE(grouped_linear);
    case OP_MOE: return INVOKE(moe);
    case OP_ROUTE: return INVOKE(route);
    default: return INVOKE(hadamard);
  }
#undef INVOKE
}

ffn_status problem_invoke(const problem_arguments *a, const ffn_context *context, size_t *bytes) {
  const void *const args[OP_COUNT] = {&a->linear,         &a->gated_linear, &a->mlp,   &a->gemm,    &a->act_and_mul,
                                      &a->grouped_linear, &a->moe,          &a->route, &a->hadamard};
  ffn_context permitting = {.size = sizeof permitting};
  if (a->quantize_x && context) permitting = *context;
  permitting.flags |= FFN_QUANTIZE_X;
  return operation_invoke(a->op, a->quantize_x ? &permitting : context, args[a->op], bytes);
}

ffn_status problem_run(const problem *p, const ffn_context *context) {
  problem_arguments arguments;
  problem_fill_arguments(p, &arguments);
  return problem_invoke(&arguments, context, NULL);
}

size_t problem_workspace(const problem *p, const ffn_context *context) {
  problem_arguments arguments;
  size_t bytes = 0;
  problem_fill_arguments(p, &arguments);
  if (problem_invoke(&arguments, context, &bytes)) die("%s", ffn_last_error());
  return bytes;
}
