#include "tests/c/random_specs.h"

#include "core/activations.h"

// Spread over the orders of magnitude, and often on or beside a tile's edge.
static int64_t random_size(uint64_t *state, int64_t max) {
  const int64_t size = random_between(state, 1, 1 + (max >> random_between(state, 0, 4)));
  return random_bits(state) % 2 ? size : (size + 15) / 16 * 16 + random_between(state, -1, 1);
}

static ffn_activation random_activation(uint64_t *state) {
  ffn_activation a = {.function = (int32_t)random_between(state, FFN_SILU, FFN_ACTIVATION_COUNT - 1)};
  if (random_bits(state) % 4) return a;
  a.alpha = a.function == FFN_SILU ? (float)PICK(state, 0, 3) / 2 : 0;
  a.gate_limit = (float)PICK(state, 0, 1);
  a.activated_limit = (float)PICK(state, 0, 3) / 4;
  a.up_limit = (float)PICK(state, 0, 1);
  a.up_offset = (float)PICK(state, 0, 1, -2);
  return a;
}

static problem_spec random_product(uint64_t *state, operation op) {
  problem_spec s = {.op = op, .dtype = (ffn_dtype)PICK(state, FFN_BFLOAT16, FFN_BFLOAT16, FFN_FLOAT16, FFN_FLOAT32)};
  s.m = random_bits(state) % 2 ? random_between(state, 1, 18) : random_size(state, test_quick ? 140 : 300);
  s.n = random_size(state, 300);
  s.k = random_size(state, test_quick ? 300 : 700);
  s.down_rows = random_size(state, 150);
  s.layout = (weight_layout)random_between(state, 0, LAYOUT_COUNT - 1);
  s.activation = random_activation(state);
  s.rounding = random_bits(state) % 4 == 0;
  s.integers = random_bits(state) % 4 == 0;
  s.addend_dtype = (ffn_dtype)PICK(state, 0, 0, s.dtype, FFN_FLOAT32);
  if (s.op == OP_LINEAR || s.op == OP_GEMM)
    s.out_dtype = (ffn_dtype)PICK(state, 0, 0, FFN_FLOAT32, FFN_FLOAT16, FFN_BFLOAT16);
  if (s.op == OP_ACT_AND_MUL) s.layout = (weight_layout)PICK(state, LAYOUT_STACKED, LAYOUT_INTERLEAVED);
  if (s.op == OP_GEMM) {
    s.layout = (weight_layout)PICK(state, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED);
    s.transpose_a = random_bits(state) % 2;
    s.alpha = (float)PICK(state, 2, 2, -4, 1) / 2;
    s.beta = s.addend_dtype ? (float)PICK(state, 2, -3) / 2 : 0;
    s.in_place = s.addend_dtype && random_bits(state) % 2;
  }
  if (random_bits(state) % 3 == 0) {
    s.padding = random_between(state, 0, 5);
    s.misalignment = random_between(state, 0, 3);
  } else {  // what the fastest kernels need
    s.padding = PICK(state, 0, 8);
    s.k = (s.k + 7) / 8 * 8;
    if (s.transpose_a) s.m = (s.m + 7) / 8 * 8;
    if (random_bits(state) % 4) s.n = (s.n + 7) / 8 * 8, s.down_rows = (s.down_rows + 7) / 8 * 8;
  }
  return s;
}

static void add_experts(uint64_t *state, problem_spec *s) {
  s->experts = PICK(state, 1, 2, 3, 6, 8, 60, 130);
  s->top_k = random_between(state, 1, s->experts > 8 ? 9 : 3);
  s->routing = (routing_pattern)random_between(state, 0, ROUTING_COUNT - 1);
  s->index_dtype = (ffn_dtype)PICK(state, FFN_INT32, FFN_INT64);
  s->weights_dtype = (ffn_dtype)PICK(state, FFN_FLOAT32, s->dtype);
  if (s->experts > 8) s->k = s->k % 96 + 8, s->n = s->n % 96 + 8;
}

static void make_route(uint64_t *state, problem_spec *s) {
  s->groups = (int32_t)PICK(state, 1, 1, 2, 3, 8);
  s->top_groups = (int32_t)random_between(state, 1, s->groups);
  const int64_t size = random_size(state, 150);
  s->experts = s->groups * size;
  s->top_k = random_between(state, 1, size * s->top_groups < 20 ? size * s->top_groups : 20);
  s->scoring = (int32_t)PICK(state, FFN_SOFTMAX, FFN_SIGMOID);
  s->group_scoring = (int32_t)PICK(state, FFN_GROUP_TOP2, FFN_GROUP_MAX);
  s->renormalize = random_bits(state) % 2;
  s->alpha = (float)PICK(state, 2, 5) / 2;
  s->m = s->m % 40 + 1;
}

static void make_hadamard(uint64_t *state, problem_spec *s) {
  const bool own_matrix = random_bits(state) % 4 == 0;
  s->addend_dtype = own_matrix ? (ffn_dtype)PICK(state, s->dtype, FFN_FLOAT32) : 0;
  s->order = own_matrix ? PICK(state, 1, 2, 3, 17, 40) : PICK(state, 1, 1, 1, 12, 20, 28, 40, 44, 76, 172);
  s->forces_order = true;
  s->family = (ffn_hadamard_family)PICK(state, FFN_FAMILY_FHT, FFN_FAMILY_QUAROT);
  s->n = s->order << random_between(state, 0, s->order > 3 ? 7 : 13);
  s->m = s->m % (1 + 50000 / s->n) + 1;
  if (random_bits(state) % 3 == 0)
    s->block = s->n, s->n *= PICK(state, 1, 2, 3, s->n < 300 ? 77 : 1), s->m = s->m % 9 + 1;
  s->transpose_a = random_bits(state) % 2;
  s->in_place = random_bits(state) % 2;
  s->alpha = s->integers ? 1 : 0.3F;
}

static void make_block(uint64_t *state, problem_spec *s) {
  s->routing = ROUTING_EVEN;
  s->groups = s->experts % 2 ? 1 : (int32_t)PICK(state, 1, 2);
  s->top_groups = (int32_t)random_between(state, 1, s->groups);
  s->top_k = 1 + (s->top_k - 1) % (s->experts / s->groups * s->top_groups);
  s->scoring = (int32_t)PICK(state, FFN_SOFTMAX, FFN_SIGMOID);
  s->group_scoring = (int32_t)PICK(state, FFN_GROUP_TOP2, FFN_GROUP_MAX);
  s->renormalize = one_in(state, 2);
  s->shared_n = one_in(state, 2) ? 0 : random_size(state, 100);
  s->has_shared_gate = one_in(state, 2);
  s->router_dtype = (ffn_dtype)PICK(state, 0, 0, FFN_FLOAT32, FFN_FLOAT16);
  s->logits_dtype = (ffn_dtype)PICK(state, 0, s->dtype);
}

// What makes a layer a whole block: its norm and residual, and types that differ.
static void surround_layer(uint64_t *state, problem_spec *s) {
  s->ungated = s->op != OP_GATED_LINEAR && one_in(state, 2);
  if (s->ungated) s->activation.up_limit = s->activation.up_offset = 0;
  if (s->ungated && s->activation.function == FFN_SWIGLU_OAI) s->activation.function = FFN_SILU;
  s->norm = s->op == OP_MOE || one_in(state, 3) ? NO_NORM : (norm_form)random_between(state, NORM_RMS, NORM_COUNT - 1);
  s->has_residual = one_in(state, 2);
  s->in_place = one_in(state, 4);
  s->alpha = (float)PICK(state, 0, 0, 1, 4) / 2;
  if (s->dtype == FFN_FLOAT32) s->weight_dtype = (ffn_dtype)PICK(state, 0, FFN_BFLOAT16, FFN_FLOAT16);
  if (problem_has_down(s)) s->out_dtype = (ffn_dtype)PICK(state, 0, 0, FFN_FLOAT32, FFN_BFLOAT16);
}

problem_spec random_spec(uint64_t *state, operation op) {
  problem_spec s = random_product(state, op);
  if (problem_has_experts(&s) || op == OP_ROUTE) add_experts(state, &s);
  if (problem_takes_residual(&s) && one_in(state, 2)) surround_layer(state, &s);
  if (op == OP_MOE_BLOCK) make_block(state, &s);
  if (op == OP_ROUTE) make_route(state, &s);
  if (op == OP_HADAMARD) make_hadamard(state, &s);
  return s;
}
