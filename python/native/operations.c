#include "operations.h"

#include <stddef.h>

static int64_t rows_of(const ffn_weight *weight) { return weight ? weight->rows : 0; }

static void complete_linear(call *c, values *read, PyObject *out) {
  read->linear.rounding = read->rounding;
  call_output(c, out, c->tensors, rows_of(read->linear.weight), read->out_dtype, &read->linear.out);
}

static void complete_gated_linear(call *c, values *read, PyObject *out) {
  read->gated_linear.rounding = read->rounding;
  call_output(c, out, c->tensors, rows_of(read->gated_linear.gate), 0, &read->gated_linear.out);
}

static void complete_mlp(call *c, values *read, PyObject *out) {
  read->mlp.rounding = read->rounding;
  if (!read->has_gate) read->mlp.gate = NULL;
  call_allow_in_place(c, c->tensors);
  call_output(c, out, c->tensors, rows_of(read->mlp.down), read->out_dtype, &read->mlp.out);
}

// A transposed matrix is used where it lies, with `flag` set in the arguments.
static void gemm_operand(call *c, const tensor *t, ffn_gemm_args *args, uint32_t flag, ffn_matrix *matrix) {
  if (t->dimensions == 2 && t->strides[0] == 1 && t->strides[1] != 1 && t->shape[1] != 1) {
    args->transpose |= flag;
    *matrix = (ffn_matrix){t->data, t->dtype, 0, t->shape[1], t->shape[0], t->strides[1]};
  } else {
    call_rows(c, t, matrix);
  }
}

static void check_gemm_shapes(call *c, const tensor *a, const tensor *b, const tensor *addend) {
  const int last = a->dimensions - 1;
  call_expect_dimensions(c, b, 2);
  if (addend) call_expect_dimensions(c, addend, a->dimensions);
  if (c->state) return;
  if (a->shape[last] != b->shape[0])
    call_fail(c, PyExc_ValueError, "b: expected %lld rows, to match the columns of a, got %lld",
              (long long)a->shape[last], (long long)b->shape[0]);
  for (int i = 0; addend && i <= last; i++) {
    const int64_t expected = i == last ? b->shape[1] : a->shape[i];
    if (addend->shape[i] != expected)
      call_fail(c, PyExc_ValueError, "c: expected size %lld in dimension %d, got %lld", (long long)expected, i,
                (long long)addend->shape[i]);
  }
}

static void complete_gemm(call *c, values *read, PyObject *out) {
  ffn_gemm_args *args = &read->gemm;
  check_gemm_shapes(c, read->a, read->b, read->c);
  if (args->beta != 0 && !read->c)
    call_fail(c, PyExc_ValueError, "c: expected a tensor, since beta is not 0, got None");
  if (c->state) return;
  gemm_operand(c, read->a, args, FFN_TRANSPOSE_A, &args->a);
  gemm_operand(c, read->b, args, FFN_TRANSPOSE_B, &args->b);
  if (args->beta != 0) call_rows(c, read->c, &args->c);
  call_allow_in_place(c, read->c);
  call_output(c, out, read->a, read->b->shape[1], read->out_dtype, &args->out);
}

static void complete_act_and_mul(call *c, values *read, PyObject *out) {
  read->act_and_mul.rounding = read->rounding;
  call_output(c, out, c->tensors, read->act_and_mul.x.columns / 2, 0, &read->act_and_mul.out);
}

static void complete_grouped_linear(call *c, values *read, PyObject *out) {
  c->keeps_output = true;
  call_output(c, out, c->tensors, rows_of(read->grouped_linear.weight), 0, &read->grouped_linear.out);
}

static void complete_route(call *c, values *read, PyObject *out) {
  call_output(c, out, c->tensors, read->top_k, FFN_FLOAT32, &read->route.weights);
  call_output(c, out, c->tensors, read->top_k, FFN_INT64, &read->route.ids);
}

static void complete_moe(call *c, values *read, PyObject *out) {
  read->moe.rounding = read->rounding;
  if (!read->has_gate) read->moe.gate = NULL;
  call_allow_in_place(c, c->tensors);
  call_output(c, out, c->tensors, rows_of(read->moe.down), read->out_dtype, &read->moe.out);
}

static void complete_moe_block(call *c, values *read, PyObject *out) {
  read->moe_block.rounding = read->rounding;
  call_allow_in_place(c, c->tensors);
  call_output(c, out, c->tensors, rows_of(read->moe_block.down), read->out_dtype, &read->moe_block.out);
}

static void complete_hadamard(call *c, values *read, PyObject *out) {
  call_allow_in_place(c, c->tensors);
  call_output(c, out, c->tensors, read->hadamard.x.columns, 0, &read->hadamard.out);
}

static void complete_dequantize(call *c, values *read, PyObject *out) {
  const ffn_weight *weight = read->dequantize.weight;
  tensor *logical = &c->tensors[MAX_TENSORS - 1];  // a spare one, which only lends its shape
  *logical = c->tensors[0];
  logical->shape[logical->dimensions - 2] = weight->rows;
  if (weight->experts) logical->shape[0] = weight->experts;
  call_output(c, out, logical, weight->columns, read->out_dtype, &read->dequantize.out);
}

#define DEFINE_RUNNER(name)                                                                   \
  static ffn_status run_##name(const ffn_context *context, const void *args, size_t *bytes) { \
    return bytes ? ffn_##name##_workspace(context, args, bytes) : ffn_##name(context, args);  \
  }
DEFINE_RUNNER(linear)
DEFINE_RUNNER(gated_linear)
DEFINE_RUNNER(mlp)
DEFINE_RUNNER(gemm)
DEFINE_RUNNER(act_and_mul)
DEFINE_RUNNER(grouped_linear)
DEFINE_RUNNER(route)
DEFINE_RUNNER(moe)
DEFINE_RUNNER(moe_block)
DEFINE_RUNNER(hadamard)
DEFINE_RUNNER(dequantize)

// NOLINTBEGIN(bugprone-macro-parentheses)
#define OPERATION(name) #name, sizeof(ffn_##name##_args), run_##name, complete_##name
#define PLACED(name, kind, place, usual) \
  { #name, kind, offsetof(values, place), usual }
#define FIELD(operation, name, kind) PLACED(name, kind, operation.name, NULL)
#define EXTRA(name, kind) PLACED(name, kind, name, NULL)
#define NORM_AND_RESIDUAL(operation)                                                          \
  PLACED(norm, NORM, operation.norm, "None"), PLACED(norm_weight, BIAS, norm.weight, "None"), \
      PLACED(norm_bias, BIAS, norm.bias, "None"), PLACED(residual, RESIDUAL, operation.residual, "None")
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
static const operation operations[] = {
    {OPERATION(linear), .takes_out = true, .arguments = {
        FIELD(linear, x, ROWS),
        FIELD(linear, weight, WEIGHT),
        FIELD(linear, bias, BIAS),
        EXTRA(out_dtype, CODE),
        EXTRA(flags, CODE),
        NORM_AND_RESIDUAL(linear),
        PLACED(activation, MAYBE_GATE, linear.activation, "None"),
        PLACED(rounding, CODE, rounding, "0"),
    }},
    {OPERATION(gated_linear), .takes_out = true, .arguments = {
        FIELD(gated_linear, x, ROWS),
        FIELD(gated_linear, gate, WEIGHT),
        FIELD(gated_linear, up, WEIGHT),
        FIELD(gated_linear, gate_bias, BIAS),
        FIELD(gated_linear, up_bias, BIAS),
        FIELD(gated_linear, activation, GATE),
        EXTRA(flags, CODE),
        NORM_AND_RESIDUAL(gated_linear),
    }},
    {OPERATION(mlp), .takes_out = true, .arguments = {
        FIELD(mlp, x, ROWS),
        FIELD(mlp, gate, GATE_WEIGHT),
        FIELD(mlp, up, WEIGHT),
        FIELD(mlp, down, WEIGHT),
        FIELD(mlp, gate_bias, BIAS),
        FIELD(mlp, up_bias, BIAS),
        FIELD(mlp, down_bias, BIAS),
        FIELD(mlp, activation, GATE),
        EXTRA(flags, CODE),
        NORM_AND_RESIDUAL(mlp),
        PLACED(has_gate, TRUTH, has_gate, "True"),
        PLACED(out_dtype, CODE, out_dtype, "0"),
        PLACED(scale, FACTOR, mlp.scale, "1.0"),
    }},
    {OPERATION(gemm), .takes_out = true, .arguments = {
        EXTRA(a, TENSOR),
        EXTRA(b, TENSOR),
        EXTRA(c, MAYBE_TENSOR),
        FIELD(gemm, alpha, FACTOR),
        FIELD(gemm, beta, NUMBER),
        EXTRA(out_dtype, CODE),
        EXTRA(flags, CODE),
    }},
    {OPERATION(act_and_mul), .takes_out = true, .arguments = {
        FIELD(act_and_mul, x, ROWS),
        FIELD(act_and_mul, activation, GATE),
        FIELD(act_and_mul, interleaved, TRUTH),
    }},
    {OPERATION(grouped_linear), .takes_out = true, .arguments = {
        FIELD(grouped_linear, x, ROWS),
        FIELD(grouped_linear, weight, EXPERT_WEIGHT),
        FIELD(grouped_linear, offsets, INDICES),
        FIELD(grouped_linear, counts, MAYBE_INDICES),
        FIELD(grouped_linear, bias, EXPERT_BIAS),
        EXTRA(flags, CODE),
    }},
    {OPERATION(route), .takes_out = false, .arguments = {
        FIELD(route, logits, ROWS),
        EXTRA(top_k, EXPERTS),
        FIELD(route, scoring, CODE),
        FIELD(route, renormalize, TRUTH),
        FIELD(route, bias, BIAS),
        FIELD(route, groups, EXPERTS),
        FIELD(route, top_groups, EXPERTS),
        FIELD(route, group_scoring, CODE),
        FIELD(route, scale, FACTOR),
    }},
    {OPERATION(moe), .takes_out = true, .arguments = {
        FIELD(moe, x, ROWS),
        FIELD(moe, gate, EXPERT_GATE_WEIGHT),
        FIELD(moe, up, EXPERT_WEIGHT),
        FIELD(moe, down, EXPERT_WEIGHT),
        FIELD(moe, ids, TOKEN_INDICES),
        FIELD(moe, weights, TOKEN_ROWS),
        FIELD(moe, gate_bias, EXPERT_BIAS),
        FIELD(moe, up_bias, EXPERT_BIAS),
        FIELD(moe, down_bias, EXPERT_BIAS),
        FIELD(moe, activation, GATE),
        EXTRA(flags, CODE),
        PLACED(residual, RESIDUAL, moe.residual, "None"),
        PLACED(has_gate, TRUTH, has_gate, "True"),
        PLACED(out_dtype, CODE, out_dtype, "0"),
    }},
    {OPERATION(moe_block), .takes_out = true, .arguments = {
        FIELD(moe_block, x, ROWS),
        FIELD(moe_block, router, WEIGHT),
        FIELD(moe_block, gate, MAYBE_EXPERT_WEIGHT),
        FIELD(moe_block, up, EXPERT_WEIGHT),
        FIELD(moe_block, down, EXPERT_WEIGHT),
        FIELD(moe_block, shared_expert_gate, MAYBE_WEIGHT),
        FIELD(moe_block, shared_expert_up, MAYBE_WEIGHT),
        FIELD(moe_block, shared_expert_down, MAYBE_WEIGHT),
        FIELD(moe_block, shared_gate, MAYBE_WEIGHT),
        FIELD(moe_block, router_bias, BIAS),
        FIELD(moe_block, logits_dtype, CODE),
        FIELD(moe_block, top_k, EXPERTS),
        FIELD(moe_block, scoring, CODE),
        FIELD(moe_block, renormalize, TRUTH),
        PLACED(bias, BIAS, moe_block.score_bias, NULL),
        FIELD(moe_block, groups, EXPERTS),
        FIELD(moe_block, top_groups, EXPERTS),
        FIELD(moe_block, group_scoring, CODE),
        FIELD(moe_block, scale, FACTOR),
        FIELD(moe_block, gate_bias, EXPERT_BIAS),
        FIELD(moe_block, up_bias, EXPERT_BIAS),
        FIELD(moe_block, down_bias, EXPERT_BIAS),
        FIELD(moe_block, activation, GATE),
        EXTRA(out_dtype, CODE),
        EXTRA(flags, CODE),
        NORM_AND_RESIDUAL(moe_block),
    }},
    {OPERATION(hadamard), .takes_out = true, .arguments = {
        FIELD(hadamard, x, ROWS),
        FIELD(hadamard, scale, FACTOR),
        FIELD(hadamard, family, CODE),
        FIELD(hadamard, order, LENGTH),
        FIELD(hadamard, matrix, MAYBE_MATRIX),
        FIELD(hadamard, block, LENGTH),
        FIELD(hadamard, transpose, TRUTH),
    }},
    {OPERATION(dequantize), .takes_out = true, .arguments = {
        FIELD(dequantize, weight, PACKED),
        EXTRA(out_dtype, CODE),
    }},
};
// clang-format on

const operation *operation_at(int index) {
  return (size_t)index < sizeof operations / sizeof *operations ? &operations[index] : NULL;
}
