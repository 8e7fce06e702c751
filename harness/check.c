// Compares a problem's output with the reference.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "harness/problem.h"

enum { ELEMENT_COST = 100 };  // of an epilogue in float64, in multiply-adds

static _Thread_local char complaint[200];

static double value_at(const problem *p, role which, int64_t row, int64_t column) {
  return read_element(p->tensors[which].dtype, problem_element(p, which, row, column), 0);
}

static interval project(const problem *p, role weight, const interval *x, int64_t token, int64_t column) {
  const problem_spec *s = &p->spec;
  const tensor *w = &p->tensors[weight];
  const role addend = weight - GATE + GATE_ADDEND;
  const void *row = problem_element(p, weight, column, 0);
  if (s->op != OP_GEMM)
    return reference_dot(x, w->dtype, row, w->column_stride, w->columns, 1, 1,
                         s->addend_dtype ? value_at(p, addend, column, 0) : 0);
  return reference_dot(x, w->dtype, row, w->column_stride, s->alpha == 0 ? 0 : w->columns, s->alpha, s->beta,
                       s->beta == 0 ? 0 : value_at(p, addend, token, column));
}

static interval gated(const problem *p, const interval *x, int64_t column) {
  const bool interleaved = p->spec.layout == LAYOUT_INTERLEAVED;
  if (p->spec.op == OP_ACT_AND_MUL)
    return reference_gate(p->spec.dtype, p->spec.activation, p->spec.rounding, x[interleaved ? 2 * column : column],
                          x[interleaved ? 2 * column + 1 : p->spec.n + column]);
  return reference_gate(p->spec.dtype, p->spec.activation, p->spec.rounding, project(p, GATE, x, 0, column),
                        project(p, UP, x, 0, column));
}

// Checks every `step`th column of a token, from `first`, and the last.
static bool token_is_right(const problem *p, int64_t token, int64_t first, int64_t step, interval *x,
                           interval *hidden) {
  const problem_spec *s = &p->spec;
  const int64_t columns = p->tensors[OUT].columns;
  for (int64_t i = 0; i < s->k; i++) x[i] = exactly(value_at(p, X, token, i));
  for (int64_t i = 0; s->op == OP_MLP && i < s->n; i++) hidden[i] = gated(p, x, i);
  for (int64_t column = 0; column < columns; column++) {
    if (column % step != first && column != columns - 1) continue;
    const interval expected =
        interval_rounded(s->out_dtype, s->op == OP_GATED_LINEAR || s->op == OP_ACT_AND_MUL ? gated(p, x, column)
                                       : s->op == OP_MLP ? project(p, DOWN, hidden, token, column)
                                                         : project(p, GATE, x, token, column));
    if (interval_contains(expected, value_at(p, OUT, token, column))) continue;
    snprintf(complaint, sizeof complaint, "out[%" PRId64 "][%" PRId64 "] is %.9g, expected %.9g to %.9g", token, column,
             value_at(p, OUT, token, column), expected.low, expected.high);
    return false;
  }
  return true;
}

static bool values_are_right(const problem *p, double budget) {
  const problem_spec *s = &p->spec;
  const double excess = (double)s->m * (double)s->n * (double)((s->op == OP_ACT_AND_MUL ? 0 : s->k) + ELEMENT_COST) *
                        (s->op == OP_MLP            ? 3
                         : s->op == OP_GATED_LINEAR ? 2
                                                    : 1) /
                        budget;
  // Odd steps reach every position within a tile. An MLP needs a token's whole hidden row, so it skips only tokens.
  const int64_t token_step = (int64_t)fmin(s->op == OP_MLP ? excess : sqrt(excess), (double)s->m) | 1;
  const int64_t column_step = s->op == OP_MLP ? 1 : (int64_t)(excess / (double)token_step) | 1;
  interval *x = allocate_or_die((size_t)(s->k + s->n) * sizeof *x);
  bool right = true;
  for (int64_t token = s->m - 1; token >= 0 && right; token -= token_step)
    right = token_is_right(p, token, token / token_step % column_step, column_step, x, x + s->k);
  free(x);
  return right;
}

static bool is_poisoned(const problem *p, int64_t index) {
  const int64_t bytes = element_bytes(p->spec.out_dtype);
  for (int64_t i = 0; i < bytes; i++)
    if ((unsigned char)p->buffers[OUT].host[index * bytes + i] != POISON) return false;
  return true;
}

static const char *check_coverage(const problem *p) {
  const tensor *out = &p->tensors[OUT];
  const int64_t elements = (int64_t)p->buffers[OUT].bytes / element_bytes(out->dtype);
  for (int64_t index = 0, column = -out->offset; index < elements; index++, column++) {
    if (column == out->row_stride) column = 0;
    const bool inside = column >= 0 && column < out->columns;
    if (inside != is_poisoned(p, index)) continue;
    snprintf(complaint, sizeof complaint, "element %" PRId64 " of the output's buffer %s", index,
             inside ? "was left unwritten, or made from poison" : "lies in a gap, but was written");
    return complaint;
  }
  return buffer_guards_intact(&p->buffers[OUT]) ? NULL : "memory beside the output was written";
}

const char *problem_check(const problem *p, double budget) {
  buffer_download(&p->buffers[OUT]);
  const char *uncovered = check_coverage(p);
  return uncovered ? uncovered : values_are_right(p, budget) ? NULL : complaint;
}
