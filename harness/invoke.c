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

static ffn_weight weight_of(const problem *p, role which) {
  if (problem_is_quantized(p, which)) return quantized_for_library(p, which);
  const tensor *t = &p->tensors[which];
  ffn_weight weight = ffn_dense_weight(device_address(p, which), t->dtype, t->rows, t->columns);
  weight.row_stride = t->row_stride;
  weight.column_stride = t->column_stride;
  weight.experts = t->experts;
  weight.expert_stride = t->expert_stride;
  return weight;
}

// What the operations that are layers have in common.
typedef struct {
  const ffn_weight *w[ROLE_COUNT];  // NULL where the problem has none
  const ffn_norm *norm;
  ffn_matrix x, residual, out;
} operands;

#define GATE_AND_UP(o, s)                                                                               \
  .rounding = (s)->rounding, .activation = (s)->activation, .gate = (s)->ungated ? NULL : (o)->w[GATE], \
  .up = (o)->w[(s)->ungated ? GATE : UP], .gate_bias = (s)->ungated ? NULL : (o)->w[GATE_ADDEND],       \
  .up_bias = (o)->w[(s)->ungated ? GATE_ADDEND : UP_ADDEND]
#define WHOLE_LAYER(o, s) GATE_AND_UP(o, s), .down = (o)->w[DOWN], .down_bias = (o)->w[DOWN_ADDEND]
#define ROWS(o) .x = (o)->x, .residual = (o)->residual, .out = (o)->out

static void fill_dense_layers(const problem_spec *s, const operands *o, problem_arguments *a) {
  a->activation = s->activation;
  a->linear = (ffn_linear_args){.size = sizeof a->linear,
                                ROWS(o),
                                .weight = o->w[GATE],
                                .bias = o->w[GATE_ADDEND],
                                .activation = s->ungated ? &a->activation : NULL,
                                .rounding = s->rounding,
                                .norm = o->norm};
  a->gated_linear =
      (ffn_gated_linear_args){.size = sizeof a->gated_linear, ROWS(o), GATE_AND_UP(o, s), .norm = o->norm};
  a->mlp = (ffn_mlp_args){.size = sizeof a->mlp, ROWS(o), WHOLE_LAYER(o, s), .norm = o->norm, .scale = s->alpha};
}

static void fill_experts(const problem *p, const operands *o, problem_arguments *a) {
  const problem_spec *s = &p->spec;
  const ffn_matrix ids = matrix_of(p, IDS, false);
  a->grouped_linear = (ffn_grouped_linear_args){
      sizeof a->grouped_linear, 0, o->x, o->w[GATE], o->w[GATE_ADDEND], ids, matrix_of(p, COUNTS, false), o->out};
  a->moe = (ffn_moe_args){
      .size = sizeof a->moe, ROWS(o), WHOLE_LAYER(o, s), .ids = ids, .weights = matrix_of(p, WEIGHTS, false)};
#define CHOICE_OF_EXPERTS                                                                                     \
  .scoring = s->scoring, .groups = s->groups, .top_groups = s->top_groups, .group_scoring = s->group_scoring, \
  .renormalize = s->renormalize, .scale = s->alpha
  a->route = (ffn_route_args){.size = sizeof a->route,
                              CHOICE_OF_EXPERTS,
                              .logits = o->x,
                              .bias = o->w[GATE_ADDEND],
                              .weights = o->out,
                              .ids = ids};
  a->moe_block = (ffn_moe_block_args){.size = sizeof a->moe_block,
                                      ROWS(o),
                                      WHOLE_LAYER(o, s),
                                      CHOICE_OF_EXPERTS,
                                      .norm = o->norm,
                                      .router = o->w[ROUTER],
                                      .router_bias = o->w[ROUTER_BIAS],
                                      .score_bias = o->w[SCORE_BIAS],
                                      .logits_dtype = s->logits_dtype,
                                      .top_k = (int32_t)s->top_k,
                                      .shared_expert_gate = s->ungated ? NULL : o->w[SHARED_EXPERT_GATE],
                                      .shared_expert_up = o->w[s->ungated ? SHARED_EXPERT_GATE : SHARED_EXPERT_UP],
                                      .shared_expert_down = o->w[SHARED_EXPERT_DOWN],
                                      .shared_gate = o->w[SHARED_GATE]};
}

static void fill_others(const problem *p, const operands *o, problem_arguments *a) {
  const problem_spec *s = &p->spec;
  const bool b_is_k_by_n = s->layout == LAYOUT_TRANSPOSED;
  a->act_and_mul = (ffn_act_and_mul_args){.size = sizeof a->act_and_mul,
                                          .rounding = s->rounding,
                                          .x = o->x,
                                          .activation = s->activation,
                                          .interleaved = s->layout == LAYOUT_INTERLEAVED,
                                          .out = o->out};
  a->gemm = (ffn_gemm_args){.size = sizeof a->gemm,
                            .transpose = (s->transpose_a ? FFN_TRANSPOSE_A : 0) | (b_is_k_by_n ? 0 : FFN_TRANSPOSE_B),
                            .a = matrix_of(p, X, s->transpose_a),
                            .b = matrix_of(p, GATE, b_is_k_by_n),
                            .c = s->in_place ? o->out : matrix_of(p, GATE_ADDEND, false),
                            .alpha = s->alpha,
                            .beta = s->beta,
                            .out = o->out};
  a->hadamard = (ffn_hadamard_args){.size = sizeof a->hadamard,
                                    .family = s->family,
                                    .x = o->x,
                                    .scale = s->alpha,
                                    .transpose = s->transpose_a,
                                    .block = s->block,
                                    .order = s->forces_order ? s->order : 0,
                                    .matrix = o->w[GATE],
                                    .out = o->out};
}

void problem_fill_arguments(const problem *p, problem_arguments *a) {
  const problem_spec *s = &p->spec;
  operands o = {.norm = s->norm ? &a->norm : NULL, .out = matrix_of(p, OUT, false)};
  for (role which = X; which < ROLE_COUNT; which++) {
    if (!p->tensors[which].dtype) continue;
    a->weights[which] = weight_of(p, which);
    o.w[which] = &a->weights[which];
  }
  const bool writes_x = s->in_place && (s->op == OP_HADAMARD || problem_has_down(s));
  o.x = matrix_of(p, writes_x ? OUT : X, false);
  o.residual = matrix_of(p, s->in_place && s->has_residual ? OUT : RESIDUAL, false);
  a->norm = (ffn_norm){.size = sizeof a->norm,
                       .kind = s->norm >= NORM_LAYER ? FFN_LAYER_NORM : FFN_RMS_NORM,
                       .weight = o.w[NORM_WEIGHT],
                       .bias = o.w[NORM_BIAS],
                       .epsilon = s->norm == NORM_OFFSET ? UNUSUAL_EPSILON : 0,
                       .offset = s->norm == NORM_OFFSET};
  a->op = s->op;
  a->quantize_x = s->x_rounding != X_KEPT;
  fill_dense_layers(s, &o, a);
  fill_experts(p, &o, a);
  fill_others(p, &o, a);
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
    case OP_MOE_BLOCK: return INVOKE(moe_block);
    default: return INVOKE(hadamard);
  }
#undef INVOKE
}

ffn_status problem_invoke(const problem_arguments *a, const ffn_context *context, size_t *bytes) {
  const void *const args[OP_COUNT] = {&a->linear,         &a->gated_linear, &a->mlp,   &a->gemm,     &a->act_and_mul,
                                      &a->grouped_linear, &a->moe,          &a->route, &a->hadamard, &a->moe_block};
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
