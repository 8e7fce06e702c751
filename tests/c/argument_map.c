#include "tests/c/argument_map.h"

#define GATE_AND_UP(args) \
  [GATE] = &(args).gate, [UP] = &(args).up, [GATE_ADDEND] = &(args).gate_bias, [UP_ADDEND] = &(args).up_bias
#define WHOLE_LAYER(args) GATE_AND_UP(args), [DOWN] = &(args).down, [DOWN_ADDEND] = &(args).down_bias
#define X_AND_OUT(args) [X] = &(args).x, [OUT] = &(args).out
#define GATING(args) .activation = &(args).activation, .rounding = &(args).rounding

static argument_map map_every_field(problem_arguments *a) {
  ffn_grouped_linear_args *grouped = &a->grouped_linear;
  const argument_map maps[OP_COUNT] = {
      [OP_LINEAR] = {.args = &a->linear,
                     .matrices = {X_AND_OUT(a->linear)},
                     .weights = {[GATE] = &a->linear.weight, [GATE_ADDEND] = &a->linear.bias}},
      [OP_GATED_LINEAR] = {.args = &a->gated_linear,
                           .matrices = {X_AND_OUT(a->gated_linear)},
                           .weights = {GATE_AND_UP(a->gated_linear)},
                           GATING(a->gated_linear)},
      [OP_MLP] = {.args = &a->mlp, .matrices = {X_AND_OUT(a->mlp)}, .weights = {WHOLE_LAYER(a->mlp)}, GATING(a->mlp)},
      [OP_GEMM] =
          {.args = &a->gemm,
           .matrices = {[X] = &a->gemm.a, [GATE] = &a->gemm.b, [GATE_ADDEND] = &a->gemm.c, [OUT] = &a->gemm.out}},
      [OP_ACT_AND_MUL] = {.args = &a->act_and_mul, .matrices = {X_AND_OUT(a->act_and_mul)}, GATING(a->act_and_mul)},
      [OP_GROUPED_LINEAR] = {.args = grouped,
                             .matrices = {X_AND_OUT(*grouped), [IDS] = &grouped->offsets, [COUNTS] = &grouped->counts},
                             .weights = {[GATE] = &grouped->weight, [GATE_ADDEND] = &grouped->bias}},
      [OP_MOE] = {.args = &a->moe,
                  .matrices = {X_AND_OUT(a->moe), [WEIGHTS] = &a->moe.weights, [IDS] = &a->moe.ids},
                  .weights = {WHOLE_LAYER(a->moe)},
                  GATING(a->moe)},
      [OP_ROUTE] = {.args = &a->route,
                    .matrices = {[X] = &a->route.logits, [IDS] = &a->route.ids, [OUT] = &a->route.weights},
                    .weights = {[GATE_ADDEND] = &a->route.bias}},
      [OP_HADAMARD] = {.args = &a->hadamard,
                       .matrices = {X_AND_OUT(a->hadamard)},
                       .weights = {[GATE] = &a->hadamard.matrix}},
  };
  return maps[a->op];
}

argument_map map_arguments(const problem *p, problem_arguments *arguments) {
  problem_fill_arguments(p, arguments);
  argument_map map = map_every_field(arguments);
  for (role which = X; which < ROLE_COUNT; which++)
    if (!p->tensors[which].dtype) map.matrices[which] = NULL, map.weights[which] = NULL;
  return map;
}
