#include "tests/c/corruptions.h"

#include <math.h>

#include "tests/c/random_specs.h"

#define HUGE_NUMBERS INT64_MAX, INT64_MIN, INT64_C(1) << 62, INT64_C(1) << 53, -(INT64_C(1) << 53)

// One operand, as either a matrix or a weight.
typedef struct {
  role which;
  ffn_matrix *matrix;
  ffn_weight *weight;
} operand;

#define FIELD(o, name) (*((o).matrix ? &(o).matrix->name : &(o).weight->name))

static operand pick_operand(uint64_t *state, call *c) {
  for (;;) {
    const role which = (role)random_between(state, X, OUT);
    if (c->map.matrices[which] || c->map.weights[which])
      return (operand){which, c->map.matrices[which], &c->arguments.weights[which]};
  }
}

static uintptr_t address_of(operand o) { return o.matrix ? (uintptr_t)o.matrix->data : (uintptr_t)o.weight->data; }

static void move_to(operand o, uintptr_t address) {
  if (o.matrix)
    o.matrix->data = (void *)address;
  else
    o.weight->data = (const void *)address;
}

static bool is_op(const call *c, operation op) { return c->p->spec.op == op; }

// Every size is shared with another operand, except the number of experts that route chooses from.
static verdict change_size(uint64_t *state, call *c) {
  const operand o = pick_operand(state, c);
  int64_t *size = (int64_t *[]){&FIELD(o, rows), &FIELD(o, columns),
                                &o.weight->experts}[random_between(state, 0, o.matrix ? 1 : 2)];
  const int64_t old = *size;
  const bool may_shrink = size != &o.weight->experts || old > 1;  // no experts means one
  if (size == &c->arguments.route.logits.columns)
    *size = PICK(state, 0, -1, FFN_MAX_EXPERTS + 1, HUGE_NUMBERS);
  else if (old <= 0 || old > INT32_MAX)  // already spoilt
    *size = -1;
  else
    *size = PICK(state, old + 1, 2 * old, may_shrink ? old - 1 : -1, may_shrink ? 0 : -1, -old,
                 old + (INT64_C(1) << 32), HUGE_NUMBERS);
  return BAD_DESCRIPTION;
}

// The stride of a dimension with one element means nothing.
static verdict enlarge_stride(uint64_t *state, call *c) {
  const operand o = pick_operand(state, c);
  const int64_t dimension = o.matrix ? 0 : random_between(state, 0, 2);
  *(int64_t *[]){&FIELD(o, row_stride), &o.weight->column_stride, &o.weight->expert_stride}[dimension] =
      PICK(state, HUGE_NUMBERS);
  return (int64_t[]){FIELD(o, rows), o.weight->columns, o.weight->experts}[dimension] > 1 ? BAD_DESCRIPTION : HARMLESS;
}

static verdict overlap_rows_of_output(uint64_t *state, call *c) {
  const role which = is_op(c, OP_ROUTE) && random_bits(state) % 2 ? IDS : OUT;
  const int64_t columns = c->p->tensors[which].columns;
  c->map.matrices[which]->row_stride = PICK(state, 0, columns - 1, 1 - columns);
  return c->p->spec.m > 1 ? BAD_DESCRIPTION : HARMLESS;
}

static bool may_have_any_float_type(const call *c, role which) {
  const problem_spec *s = &c->p->spec;
  const bool is_layer = problem_takes_residual(s) || is_op(c, OP_GROUPED_LINEAR);
  if (is_layer && s->dtype == FFN_FLOAT32 && which != OUT && which != WEIGHTS) return true;
  if ((which >= NORM_WEIGHT && which <= SCORE_BIAS) || which == SHARED_GATE || which == RESIDUAL) return true;
  if (which == OUT) return is_op(c, OP_LINEAR) || is_op(c, OP_GEMM) || problem_has_down(s);
  return (is_op(c, OP_GEMM) && which == GATE_ADDEND) || is_op(c, OP_ROUTE) || (is_op(c, OP_HADAMARD) && which == GATE);
}

static verdict change_dtype(uint64_t *state, call *c) {
  const operand o = pick_operand(state, c);
  const ffn_dtype not_that_of_x = c->p->spec.dtype == FFN_FLOAT16 ? FFN_BFLOAT16 : FFN_FLOAT16;
  if (o.which == IDS || o.which == COUNTS)
    FIELD(o, dtype) = (ffn_dtype)PICK(state, FFN_FLOAT32, FFN_BFLOAT16, 0, FFN_INT64 + 1, -1);
  else if (may_have_any_float_type(c, o.which) || random_bits(state) % 2)
    FIELD(o, dtype) = (ffn_dtype)PICK(state, FFN_INT32, FFN_INT64, 0, FFN_INT64 + 1, -1, INT32_MAX, INT32_MIN);
  else
    FIELD(o, dtype) = not_that_of_x;
  return BAD_DESCRIPTION;
}

static verdict drop_or_misalign_data(uint64_t *state, call *c) {
  const operand o = pick_operand(state, c);
  const uintptr_t bytes = (uintptr_t)element_bytes(c->p->tensors[o.which].dtype);
  move_to(o, random_bits(state) % 2 ? 0 : address_of(o) + (uintptr_t)PICK(state, 1, (int64_t)bytes / 2));
  return BAD_MEMORY;
}

// Another operand starts on some element of an output.
static verdict overlap_output(uint64_t *state, call *c) {
  const role target = is_op(c, OP_ROUTE) && random_bits(state) % 2 ? IDS : OUT;
  const tensor *out = &c->p->tensors[target];
  operand o = pick_operand(state, c);
  while (o.which == target) o = pick_operand(state, c);
  const int64_t row = random_between(state, 0, out->rows - 1), column = random_between(state, 0, out->columns - 1);
  const uintptr_t first = (uintptr_t)(c->p->buffers[target].data + out->offset * element_bytes(out->dtype));
  const uintptr_t element = first + (uintptr_t)((row * out->row_stride + column) * element_bytes(out->dtype));
  const uintptr_t aligned = element - element % (uintptr_t)element_bytes(c->p->tensors[o.which].dtype);
  const bool may_write_x = is_op(c, OP_HADAMARD) || problem_has_down(&c->p->spec);
  const bool may_be_in_place = o.which == X ? may_write_x : o.which == (is_op(c, OP_GEMM) ? GATE_ADDEND : RESIDUAL);
  if (may_be_in_place && aligned == first) return HARMLESS;
  move_to(o, aligned);
  return BAD_MEMORY;
}

static verdict drop_weight_or_set_reserved(uint64_t *state, call *c) {
  const operand o = pick_operand(state, c);
  const bool is_optional_gate = o.which == GATE && problem_has_down(&c->p->spec) && !c->p->spec.ungated;
  if (o.matrix)
    o.matrix->reserved = (int32_t)PICK(state, 1, -1, INT32_MIN);
  else if ((o.which <= DOWN || o.which == ROUTER) && !is_optional_gate && !is_op(c, OP_HADAMARD))
    *c->map.weights[o.which] = NULL;
  else
    return HARMLESS;  // without an optional weight it would be another problem
  return BAD_DESCRIPTION;
}

static int32_t above_or_below(uint64_t *state, int64_t last) {
  return (int32_t)PICK(state, last + 1, last + 1, -1, INT32_MAX, INT32_MIN);
}

static float not_finite(uint64_t *state) { return (float[]){NAN, INFINITY, -INFINITY}[random_between(state, 0, 2)]; }

static void spoil_gate(uint64_t *state, const argument_map *map) {
  ffn_activation *a = map->activation;
  float *positive =
      (float *[]){&a->alpha, &a->gate_limit, &a->activated_limit, &a->up_limit}[random_between(state, 0, 3)];
  switch (random_between(state, 0, 4)) {
    case 0: *map->rounding = above_or_below(state, FFN_ROUND_STEPWISE); break;
    case 1: a->function = above_or_below(state, FFN_ACTIVATION_COUNT - 1); break;
    case 2: *(random_bits(state) % 2 ? &a->alpha : &a->up_offset) = not_finite(state); break;
    default: *positive = random_bits(state) % 2 ? NAN : -1;
  }
}

static void spoil_route(uint64_t *state, ffn_route_args *a, const problem_spec *s) {
  switch (random_between(state, 0, 6)) {
    case 0: a->scoring = above_or_below(state, FFN_SIGMOID); break;
    case 1: a->group_scoring = above_or_below(state, FFN_GROUP_MAX); break;
    case 2: a->renormalize = above_or_below(state, 1); break;
    case 3: a->groups = above_or_below(state, s->experts); break;
    case 4: a->top_groups = above_or_below(state, s->groups); break;
    case 5: a->scale = not_finite(state); break;
    default: a->reserved = above_or_below(state, 0);
  }
}

static void spoil_norm(uint64_t *state, ffn_norm *norm) {
  switch (random_between(state, 0, 3)) {
    case 0: norm->kind = above_or_below(state, FFN_LAYER_NORM); break;
    case 1: norm->epsilon = random_bits(state) % 2 ? -1 : not_finite(state); break;
    case 2: norm->offset = not_finite(state); break;
    default: norm->size = (uint32_t)PICK(state, 0, 31, INT32_MAX);
  }
}

static void spoil_block(uint64_t *state, ffn_moe_block_args *a, const problem_spec *s) {
  switch (random_between(state, 0, 4)) {
    case 0: a->top_k = random_bits(state) % 2 ? 0 : above_or_below(state, s->experts); break;
    case 1: a->logits_dtype = above_or_below(state, FFN_BFLOAT16); break;
    case 2: a->groups = above_or_below(state, s->experts); break;
    case 3: a->scoring = above_or_below(state, FFN_SIGMOID); break;
    default: a->scale = not_finite(state);
  }
}

static void spoil_hadamard(uint64_t *state, ffn_hadamard_args *a, const problem_spec *s) {
  switch (random_between(state, 0, 4)) {
    case 0: a->family = above_or_below(state, FFN_FAMILY_QUAROT); break;
    case 1: a->transpose = above_or_below(state, 1); break;
    case 2: a->block = PICK(state, -1, s->n + 1, 2 * s->n, HUGE_NUMBERS); break;
    case 3: a->order = PICK(state, -1, 92, 257, s->order + (INT64_C(1) << 32), HUGE_NUMBERS); break;
    default: a->scale = not_finite(state);
  }
}

static verdict spoil_option(uint64_t *state, call *c) {
  problem_arguments *a = &c->arguments;
  const int64_t choice = random_between(state, 0, 2);
  if (c->p->spec.norm && choice == 0)
    spoil_norm(state, &a->norm);
  else if (is_op(c, OP_MOE_BLOCK) && choice == 1)
    spoil_block(state, &a->moe_block, &c->p->spec);
  else if (is_op(c, OP_LINEAR) || is_op(c, OP_GROUPED_LINEAR))
    a->linear.reserved = a->grouped_linear.reserved = (uint32_t)above_or_below(state, 0);
  else if (is_op(c, OP_GEMM))
    a->gemm.transpose |= 4U << random_between(state, 0, 29);
  else if (is_op(c, OP_ROUTE))
    spoil_route(state, &a->route, &c->p->spec);
  else if (is_op(c, OP_HADAMARD))
    spoil_hadamard(state, &a->hadamard, &c->p->spec);
  else if (is_op(c, OP_ACT_AND_MUL) && choice < 2)
    *(choice ? &a->act_and_mul.interleaved : &a->act_and_mul.reserved) = above_or_below(state, choice);
  else
    spoil_gate(state, &c->map);
  return BAD_DESCRIPTION;
}

// Sizes a little too large would be read past their struct. abi.c has those.
static verdict change_struct_size(uint64_t *state, call *c) {
  const operand o = pick_operand(state, c);
  uint32_t *size = !o.matrix ? &o.weight->size : random_bits(state) % 2 ? &c->context.size : c->map.args;
  *size = (uint32_t)PICK(state, 0, 1, 63, 1 << 20, INT32_MAX, UINT32_MAX);
  return BAD_DESCRIPTION;
}

static verdict spoil_context(uint64_t *state, call *c) {
  ffn_context *context = &c->context;
  const ffn_tier of_other_device = test_context.device == FFN_DEVICE_GPU ? FFN_TIER_SCALAR : FFN_TIER_PORTABLE;
  switch (random_between(state, 0, 5)) {
    case 0: context->flags |= 16U << random_between(state, 0, 27); break;
    case 1: context->device = above_or_below(state, FFN_DEVICE_GPU); break;
    case 2: context->device_index = above_or_below(state, 1000); break;
    case 3:
      context->max_tier = (ffn_tier)PICK(state, -1, 1, test_context.max_tier + 1, of_other_device, INT32_MAX);
      break;
    case 4: context->threads = above_or_below(state, 1 << 20); break;
    default: context->workspace = NULL, context->workspace_bytes = (size_t)PICK(state, 1, -1);
  }
  return BAD_DESCRIPTION;
}

static verdict shorten_workspace(uint64_t *state, call *c) {
  const int64_t needed = (int64_t)(c->context.workspace_bytes % INT32_MAX);
  if (needed == 0) return HARMLESS;
  c->context.workspace_bytes = (size_t)PICK(state, 0, needed / 2, needed - 1);
  return BAD_MEMORY;
}

static verdict put_workspace_on_operand(uint64_t *state, call *c) {
  c->context.workspace = (void *)address_of(pick_operand(state, c));
  return c->context.workspace_bytes ? BAD_MEMORY : HARMLESS;
}

const corruption corruptions[CORRUPTION_COUNT] = {
    {"a size", change_size},
    {"a huge stride", enlarge_stride},
    {"output rows that meet", overlap_rows_of_output},
    {"a dtype", change_dtype},
    {"NULL or misaligned data", drop_or_misalign_data},
    {"an operand on an output", overlap_output},
    {"a NULL weight or a reserved field", drop_weight_or_set_reserved},
    {"an option", spoil_option},
    {"a struct's size", change_struct_size},
    {"the context", spoil_context},
    {"a short workspace", shorten_workspace},
    {"the workspace on an operand", put_workspace_on_operand},
};
