#include "tests/c/argument_map.h"

// A lone weight is the library's up.
#define GATE_AND_UP(args)                                                                                      \
  [GATE] = ungated ? &(args).up : &(args).gate, [GATE_ADDEND] = ungated ? &(args).up_bias : &(args).gate_bias, \
  [UP] = &(args).up, [UP_ADDEND] = &(args).up_bias
#define WHOLE_LAYER(args) GATE_AND_UP(args), [DOWN] = &(args).down, [DOWN_ADDEND] = &(args).down_bias
#define X_AND_OUT(args) [X] = &(args).x, [OUT] = &(args).out
#define ROWS(args) X_AND_OUT(args), [RESIDUAL] = &(args).residual
#define GATING(args) .activation = &(args).activation, .rounding = &(args).rounding

static argument_map map_every_field(problem_arguments *a, bool ungated) {
  ffn_moe_block_args *block = &a->moe_block;
  ffn_grouped_linear_args *grouped = &a->grouped_linear;
  const argument_map maps[OP_COUNT] = {
      [OP_LINEAR] = {.args = &a->linear,
                     .matrices = {ROWS(a->linear)},
                     .weights = {[GATE] = &a->linear.weight, [GATE_ADDEND] = &a->linear.bias}},
      [OP_GATED_LINEAR] = {.args = &a->gated_linear,
                           .matrices = {ROWS(a->gated_linear)},
                           .weights = {GATE_AND_UP(a->gated_linear)},
                           GATING(a->gated_linear)},
      [OP_MLP] = {.args = &a->mlp, .matrices = {ROWS(a->mlp)}, .weights = {WHOLE_LAYER(a->mlp)}, GATING(a->mlp)},
      [OP_GEMM] =
          {.args = &a->gemm,
           .matrices = {[X] = &a->gemm.a, [GATE] = &a->gemm.b, [GATE_ADDEND] = &a->gemm.c, [OUT] = &a->gemm.out}},
      [OP_ACT_AND_MUL] = {.args = &a->act_and_mul, .matrices = {X_AND_OUT(a->act_and_mul)}, GATING(a->act_and_mul)},
      [OP_GROUPED_LINEAR] = {.args = grouped,
                             .matrices = {X_AND_OUT(*grouped), [IDS] = &grouped->offsets, [COUNTS] = &grouped->counts},
                             .weights = {[GATE] = &grouped->weight, [GATE_ADDEND] = &grouped->bias}},
      [OP_MOE] = {.args = &a->moe,
                  .matrices = {ROWS(a->moe), [WEIGHTS] = &a->moe.weights, [IDS] = &a->moe.ids},
                  .weights = {WHOLE_LAYER(a->moe)},
                  GATING(a->moe)},
      [OP_ROUTE] = {.args = &a->route,
                    .matrices = {[X] = &a->route.logits, [IDS] = &a->route.ids, [OUT] = &a->route.weights},
                    .weights = {[GATE_ADDEND] = &a->route.bias}},
      [OP_HADAMARD] = {.args = &a->hadamard,
                       .matrices = {X_AND_OUT(a->hadamard)},
                       .weights = {[GATE] = &a->hadamard.matrix}},
      [OP_MOE_BLOCK] =
          {.args = block,
           .matrices = {ROWS(*block)},
           .weights = {WHOLE_LAYER(*block), [ROUTER] = &block->router, [ROUTER_BIAS] = &block->router_bias,
                       [SCORE_BIAS] = &block->score_bias,
                       [SHARED_EXPERT_GATE] = ungated ? &block->shared_expert_up : &block->shared_expert_gate,
                       [SHARED_EXPERT_UP] = &block->shared_expert_up, [SHARED_EXPERT_DOWN] = &block->shared_expert_down,
                       [SHARED_GATE] = &block->shared_gate},
           GATING(*block)},
  };
  return maps[a->op];
}

argument_map map_arguments(const problem *p, problem_arguments *arguments) {
  problem_fill_arguments(p, arguments);
  argument_map map = map_every_field(arguments, p->spec.ungated);
  map.weights[NORM_WEIGHT] = &arguments->norm.weight;
  map.weights[NORM_BIAS] = &arguments->norm.bias;
  for (role which = X; which < ROLE_COUNT; which++)
    if (!p->tensors[which].dtype) map.matrices[which] = NULL, map.weights[which] = NULL;
  return map;
}
