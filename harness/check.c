// Compares a problem's output with the reference.
#include "harness/check.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "harness/quantized.h"
#include "harness/routing.h"

enum { ELEMENT_COST = 100 };  // of an epilogue in float64, in multiply-adds
enum { DECODING_COST = 6 };   // of a product with a quantised weight, likewise

const char *complain(const char *format, ...) {
  static _Thread_local char complaint[200];
  va_list values;
  va_start(values, format);
  vsnprintf(complaint, sizeof complaint, format, values);
  va_end(values);
  return complaint;
}

double value_at(const problem *p, role which, int64_t row, int64_t column) {
  return read_element(p->tensors[which].dtype, problem_element(p, which, row, column), 0);
}

const char *check_element(const problem *p, int64_t row, int64_t column, interval expected) {
  if (interval_contains(expected, value_at(p, OUT, row, column))) return NULL;
  return complain("out[%" PRId64 "][%" PRId64 "] is %.9g, expected %.9g to %.9g", row, column,
                  value_at(p, OUT, row, column), expected.low, expected.high);
}

// One token, as one expert sees it.
typedef struct {
  const problem *p;
  int64_t token, expert;
  interval *x, *hidden;
  ffn_weight quantized[DOWN + 1];
  x_forms *inputs[DOWN + 1];  // what each quantised weight meets
  decoded *row;
} view;

static view view_new(const problem *p) {
  const size_t columns = (size_t)(p->spec.k + p->spec.n);
  view v = {.p = p, .x = allocate_or_die(columns * sizeof *v.x), .row = allocate_or_die(columns * sizeof *v.row)};
  v.hidden = v.x + p->spec.k;
  for (role weight = GATE; weight <= DOWN; weight++) {
    if (!problem_is_quantized(p, weight)) continue;
    v.quantized[weight] = quantized_for_reference(p, weight);
    v.inputs[weight] = allocate_or_die(columns * sizeof(x_forms));
  }
  return v;
}

static void view_free(view *v) {
  for (role weight = GATE; weight <= DOWN; weight++) free(v->inputs[weight]);
  free(v->row);
  free(v->x);
}

static void prepare_input(const view *v, role weight, const interval *x) {
  if (problem_is_quantized(v->p, weight)) reference_prepare_x(x, &v->quantized[weight], v->expert, v->inputs[weight]);
}

// Only a 16-bit x that meets an FP8 weight may become E4M3.
static x_rounding rounding_for(const problem *p, role weight) {
  const bool suits_e4m3 = p->tensors[weight].dtype == FFN_FP8 && p->spec.dtype != FFN_FLOAT32;
  return permits_e4m3(p->spec.x_rounding) && !suits_e4m3 ? X_KEPT : p->spec.x_rounding;
}

static interval project(const view *v, role weight, const interval *x, int64_t column) {
  const problem *p = v->p;
  const problem_spec *s = &p->spec;
  const tensor *w = &p->tensors[weight];
  const role addend = weight - GATE + GATE_ADDEND;
  const bool has_bias = s->addend_dtype && s->op != OP_GEMM;
  const double bias =
      has_bias ? read_element(s->addend_dtype, problem_expert_element(p, addend, v->expert, column, 0), 0) : 0;
  if (problem_is_quantized(p, weight)) {
    reference_decode_row(&v->quantized[weight], v->expert, column, v->row);
    return reference_quantized_dot(v->inputs[weight], s->dtype, rounding_for(p, weight), v->row, w->columns, bias);
  }
  const void *row = problem_expert_element(p, weight, v->expert, column, 0);
  if (s->op == OP_GEMM)
    return reference_dot(x, w->dtype, row, w->column_stride, s->alpha == 0 ? 0 : w->columns, s->alpha, s->beta,
                         s->beta == 0 ? 0 : value_at(p, addend, v->token, column));
  return reference_dot(x, w->dtype, row, w->column_stride, w->columns, 1, 1, bias);
}

static interval gated(const view *v, int64_t column) {
  const problem_spec *s = &v->p->spec;
  const bool interleaved = s->layout == LAYOUT_INTERLEAVED;
  if (s->op == OP_ACT_AND_MUL)
    return reference_gate(s->dtype, s->activation, s->rounding, v->x[interleaved ? 2 * column : column],
                          v->x[interleaved ? 2 * column + 1 : s->n + column]);
  return reference_gate(s->dtype, s->activation, s->rounding, project(v, GATE, v->x, column),
                        project(v, UP, v->x, column));
}

static void prepare_x(const view *v) {
  prepare_input(v, GATE, v->x);
  prepare_input(v, UP, v->x);
}

static void fill_hidden(const view *v) {
  for (int64_t i = 0; i < v->p->spec.n; i++) v->hidden[i] = gated(v, i);
  prepare_input(v, DOWN, v->hidden);
}

static const char *check_mixture(view v) {
  const problem_spec *s = &v.p->spec;
  interval *rows = allocate_or_die((size_t)(s->top_k * s->down_rows) * sizeof *rows);  // [column][choice]
  double *weights = allocate_or_die((size_t)s->top_k * sizeof *weights);
  int64_t used = 0;
  for (int64_t choice = 0; choice < s->top_k; choice++) {
    if ((v.expert = routing_expert(v.p, v.token, choice)) < 0) continue;
    prepare_x(&v);
    fill_hidden(&v);
    for (int64_t i = 0; i < s->down_rows; i++)
      rows[i * s->top_k + used] = interval_rounded(s->dtype, project(&v, DOWN, v.hidden, i));
    weights[used++] = value_at(v.p, WEIGHTS, v.token, choice);
  }
  const char *fault = NULL;
  for (int64_t i = 0; i < s->down_rows && !fault; i++)
    fault =
        check_element(v.p, v.token, i, interval_rounded(s->dtype, reference_mix(rows + i * s->top_k, weights, used)));
  free(weights);
  free(rows);
  return fault;
}

// Checks every `step`th column of a token, from `first`, and the last.
static const char *check_token(view v, int64_t first, int64_t step) {
  const problem_spec *s = &v.p->spec;
  const int64_t columns = v.p->tensors[OUT].columns;
  for (int64_t i = 0; i < s->k; i++) v.x[i] = exactly(value_at(v.p, X, v.token, i));
  if (s->op == OP_MOE) return check_mixture(v);
  if (s->op == OP_GROUPED_LINEAR && (v.expert = routing_expert(v.p, v.token, 0)) < 0) return NULL;
  prepare_x(&v);
  if (s->op == OP_MLP) fill_hidden(&v);
  const char *fault = NULL;
  for (int64_t column = 0; column < columns && !fault; column++) {
    if (column % step != first && column != columns - 1) continue;
    const interval expected = s->op == OP_GATED_LINEAR || s->op == OP_ACT_AND_MUL ? gated(&v, column)
                              : s->op == OP_MLP                                   ? project(&v, DOWN, v.hidden, column)
                                                                                  : project(&v, GATE, v.x, column);
    fault = check_element(v.p, v.token, column, interval_rounded(s->out_dtype, expected));
  }
  return fault;
}

static const char *check_products(const problem *p, double budget) {
  const problem_spec *s = &p->spec;
  if (problem_is_quantized(p, GATE) || problem_is_quantized(p, UP)) budget /= DECODING_COST;
  const bool whole_rows = problem_has_down(s);  // it needs a token's whole hidden row, so it skips only tokens
  const double excess = (double)s->m * (double)s->n * (double)((s->op == OP_ACT_AND_MUL ? 0 : s->k) + ELEMENT_COST) *
                        (whole_rows                 ? 3
                         : s->op == OP_GATED_LINEAR ? 2
                                                    : 1) *
                        (s->op == OP_MOE ? (double)s->top_k : 1) / budget;
  // Odd steps reach every position within a tile.
  const int64_t token_step = (int64_t)fmin(whole_rows ? excess : sqrt(excess), (double)s->m) | 1;
  const int64_t column_step = whole_rows ? 1 : (int64_t)(excess / (double)token_step) | 1;
  view v = view_new(p);
  const char *fault = NULL;
  for (v.token = s->m - 1; v.token >= 0 && !fault; v.token -= token_step)
    fault = check_token(v, v.token / token_step % column_step, column_step);
  view_free(&v);
  return fault;
}

static bool is_poisoned(const problem *p, role which, int64_t index) {
  const int64_t bytes = element_bytes(p->tensors[which].dtype);
  for (int64_t i = 0; i < bytes; i++)
    if ((unsigned char)p->buffers[which].host[index * bytes + i] != POISON) return false;
  return true;
}

const char *check_coverage(const problem *p, role which) {
  const tensor *out = &p->tensors[which];
  const int64_t elements = (int64_t)p->buffers[which].bytes / element_bytes(out->dtype);
  bool row_is_written = true;
  buffer_download(&p->buffers[which]);
  for (int64_t index = 0, row = 0, column = -out->offset; index < elements; index++, column++) {
    if (column == out->row_stride) column = 0, row++;
    if (column == 0 && p->spec.op == OP_GROUPED_LINEAR) row_is_written = routing_expert(p, row, 0) >= 0;
    const bool inside = row_is_written && column >= 0 && column < out->columns;
    if (inside == is_poisoned(p, which, index))
      return complain("element %" PRId64 " of the buffer of %s %s", index, which == OUT ? "out" : "ids",
                      inside ? "was left unwritten, or made from poison" : "lies in a gap, but was written");
  }
  return buffer_guards_intact(&p->buffers[which]) ? NULL : "memory beside an output was written";
}

const char *problem_check(const problem *p, double budget) {
  const char *uncovered = check_coverage(p, OUT);
  return uncovered                   ? uncovered
         : p->spec.op == OP_ROUTE    ? check_route(p)
         : p->spec.op == OP_HADAMARD ? check_hadamard(p, budget)
                                     : check_products(p, budget);
}
