// Lays out and fills a problem's operands, and calls the library on them.
#include "harness/problem.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/random.h"

const char *const operation_names[OP_COUNT] = {"linear", "gated_linear", "mlp", "gemm", "act_and_mul"};
const char *const layout_names[LAYOUT_COUNT] = {
    "separate", "stacked", "interleaved", "transposed", "transposed-interleaved", "scattered", "reversed"};

static tensor lay_out(const problem_spec *spec, role home, ffn_dtype dtype, int64_t rows, int64_t columns,
                      weight_layout layout) {
  const int64_t gap = spec->padding, start = spec->misalignment;
  switch (layout) {
    case LAYOUT_TRANSPOSED:
    case LAYOUT_TRANSPOSED_INTERLEAVED: return (tensor){home, dtype, start, rows, columns, 1, rows + gap};
    case LAYOUT_SCATTERED: return (tensor){home, dtype, start, rows, columns, 3 * columns + gap, 3};
    case LAYOUT_REVERSED: {
      const int64_t last = rows && columns ? (rows - 1) * (columns + gap) + columns - 1 : 0;
      return (tensor){home, dtype, start + last, rows, columns, -columns - gap, -1};
    }
    default: return (tensor){home, dtype, start, rows, columns, columns + gap, 1};
  }
}

static size_t bytes_of(const tensor *t) {
  if (t->rows == 0 || t->columns == 0) return 0;
  const int64_t last = t->row_stride < 0 ? 0 : (t->rows - 1) * t->row_stride + (t->columns - 1) * t->column_stride;
  return (size_t)((t->offset + last + 1) * element_bytes(t->dtype));
}

static void add_tensor(problem *p, ffn_device device, tensor t) {
  p->tensors[t.home] = t;
  p->buffers[t.home] = buffer_new(device, bytes_of(&t));
}

static void add_gate_and_up(problem *p, ffn_device device) {
  const problem_spec *s = &p->spec;
  const bool interleaved = s->layout == LAYOUT_INTERLEAVED || s->layout == LAYOUT_TRANSPOSED_INTERLEAVED;
  if (!interleaved && s->layout != LAYOUT_STACKED) {
    add_tensor(p, device, lay_out(s, GATE, s->dtype, s->n, s->k, s->layout));
    add_tensor(p, device, lay_out(s, UP, s->dtype, s->n, s->k, s->layout));
    return;
  }
  add_tensor(p, device, lay_out(s, GATE, s->dtype, 2 * s->n, s->k, s->layout));
  tensor *gate = &p->tensors[GATE], *up = &p->tensors[UP];
  const int64_t distance = gate->row_stride * (interleaved ? 1 : s->n);
  gate->rows = s->n;
  gate->row_stride *= interleaved ? 2 : 1;
  *up = *gate;
  up->offset += distance;
}

void *problem_element(const problem *p, role which, int64_t row, int64_t column) {
  const tensor *t = &p->tensors[which];
  return p->buffers[t->home].host +
         (t->offset + row * t->row_stride + column * t->column_stride) * element_bytes(t->dtype);
}

// Draws from a table of ready-made elements, because a large layer has hundreds of millions.
static void fill(const problem *p, role which, role stream) {
  enum { TABLE = 1021 };
  const tensor *t = &p->tensors[which];
  const bool is_weight = which == GATE || which == UP || which == DOWN, wide = t->dtype == FFN_FLOAT32;
  const double scale = is_weight && t->columns ? 1 / sqrt((double)t->columns) : 1;
  uint64_t state = p->spec.seed * ROLE_COUNT + stream;
  union {
    float wide[TABLE];
    uint16_t narrow[TABLE];
  } table;
  for (int i = 0; i < TABLE; i++)
    write_element(t->dtype, &table, i, p->spec.integers ? i % 3 - 1 : scale * random_normal(&state));
  for (int64_t row = 0; row < t->rows; row++) {
    void *target = problem_element(p, which, row, 0);
    for (int64_t column = 0; column < t->columns; column++) {
      const uint64_t choice = (random_bits(&state) >> 32) * TABLE >> 32;
      if (wide)
        ((float *)target)[column * t->column_stride] = table.wide[choice];
      else
        ((uint16_t *)target)[column * t->column_stride] = table.narrow[choice];
    }
  }
}

static void add_addends(problem *p, ffn_device device) {
  const problem_spec *s = &p->spec;
  if (s->op == OP_GEMM) {
    add_tensor(p, device, lay_out(s, GATE_ADDEND, s->addend_dtype, s->m, s->n, LAYOUT_SEPARATE));
    return;
  }
  for (role weight = GATE; weight <= DOWN; weight++)
    if (p->tensors[weight].dtype)
      add_tensor(p, device,
                 lay_out(s, weight - GATE + GATE_ADDEND, s->addend_dtype, p->tensors[weight].rows, 1, LAYOUT_SEPARATE));
}

problem problem_new(ffn_device device, problem_spec spec) {
  if (spec.op == OP_ACT_AND_MUL) spec.k = 2 * spec.n, spec.addend_dtype = 0;
  if (!spec.out_dtype) spec.out_dtype = spec.dtype;
  if (!spec.down_rows) spec.down_rows = spec.k;
  if (spec.in_place) spec.addend_dtype = spec.out_dtype;
  problem p = {.spec = spec};
  add_tensor(&p, device,
             lay_out(&spec, X, spec.dtype, spec.m, spec.k, spec.transpose_a ? LAYOUT_TRANSPOSED : LAYOUT_SEPARATE));
  if (spec.op == OP_GATED_LINEAR || spec.op == OP_MLP)
    add_gate_and_up(&p, device);
  else if (spec.op != OP_ACT_AND_MUL)
    add_tensor(&p, device, lay_out(&spec, GATE, spec.dtype, spec.n, spec.k, spec.layout));
  if (spec.op == OP_MLP) add_tensor(&p, device, lay_out(&spec, DOWN, spec.dtype, spec.down_rows, spec.n, spec.layout));
  if (spec.addend_dtype) add_addends(&p, device);
  add_tensor(&p, device,
             lay_out(&spec, OUT, spec.out_dtype, spec.m, spec.op == OP_MLP ? spec.down_rows : spec.n, LAYOUT_SEPARATE));

  for (role which = X; which < OUT; which++)
    if (p.tensors[which].dtype) fill(&p, which, which);
  for (role which = X; which < OUT; which++) buffer_upload(&p.buffers[which]);
  if (spec.in_place) problem_reset_output(&p);
  return p;
}

void problem_reset_output(const problem *p) {
  memset(p->buffers[OUT].host, POISON, p->buffers[OUT].bytes);
  if (p->spec.in_place) fill(p, OUT, GATE_ADDEND);
  buffer_upload(&p->buffers[OUT]);
}

void problem_free(problem *p) {
  for (role which = X; which < ROLE_COUNT; which++) buffer_free(&p->buffers[which]);
}

void problem_describe(const problem_spec *s, char *text, size_t size) {
  snprintf(text, size,
           "%s %s m=%" PRId64 " n=%" PRId64 " k=%" PRId64 " %s padding=%" PRId64 " misalignment=%" PRId64
           " out=%d addend=%d activation=%d rounding=%d transpose_a=%d integers=%d",
           operation_names[s->op], dtype_name(s->dtype), s->m, s->n, s->k, layout_names[s->layout], s->padding,
           s->misalignment, s->out_dtype, s->addend_dtype, s->activation.function, s->rounding, s->transpose_a,
           s->integers);
}

static void *device_address(const problem *p, role which) {
  const tensor *t = &p->tensors[which];
  return t->rows && t->columns ? p->buffers[t->home].data + t->offset * element_bytes(t->dtype) : NULL;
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
    a->weights[which] = ffn_dense_weight(device_address(p, which), t->dtype, t->rows, t->columns);
    a->weights[which].row_stride = t->row_stride;
    a->weights[which].column_stride = t->column_stride;
    w[which] = t->dtype ? &a->weights[which] : NULL;
  }
  const ffn_matrix x = matrix_of(p, X, s->transpose_a), out = matrix_of(p, OUT, false);
  const bool b_is_k_by_n = s->layout == LAYOUT_TRANSPOSED;
  a->op = s->op;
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
}

ffn_status problem_invoke(const problem_arguments *a, const ffn_context *context, size_t *bytes) {
  switch (a->op) {
    case OP_LINEAR: return bytes ? ffn_linear_workspace(context, &a->linear, bytes) : ffn_linear(context, &a->linear);
    case OP_GATED_LINEAR:
      return bytes ? ffn_gated_linear_workspace(context, &a->gated_linear, bytes)
                   : ffn_gated_linear(context, &a->gated_linear);
    case OP_MLP: return bytes ? ffn_mlp_workspace(context, &a->mlp, bytes) : ffn_mlp(context, &a->mlp);
    case OP_ACT_AND_MUL:
      return bytes ? ffn_act_and_mul_workspace(context, &a->act_and_mul, bytes)
                   : ffn_act_and_mul(context, &a->act_and_mul);
    default: return bytes ? ffn_gemm_workspace(context, &a->gemm, bytes) : ffn_gemm(context, &a->gemm);
  }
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
