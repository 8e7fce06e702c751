// Checks the operations that are made of products, and act_and_mul, one token at a time.
#include <math.h>
#include <stdlib.h>

#include "harness/check.h"
#include "harness/quantized.h"
#include "harness/routing.h"

enum { ELEMENT_COST = 100 };  // of an epilogue in float64, in multiply-adds
enum { DECODING_COST = 6 };   // of a product with a quantised weight, likewise

// One token, as one expert sees it.
typedef struct {
  const problem *p;
  int64_t token, expert;
  interval *x, *hidden;
  interval *blurred;  // one of those, where it may have been rounded to the type of a weight
  ffn_weight quantized[DOWN + 1];
  x_forms *inputs[DOWN + 1];  // what each quantised weight meets
  decoded *row;
} view;

static view view_new(const problem *p) {
  const size_t columns = (size_t)(p->spec.k + p->spec.n + p->spec.shared_n);
  view v = {.p = p, .x = allocate_or_die(columns * sizeof *v.x), .row = allocate_or_die(columns * sizeof *v.row)};
  v.hidden = v.x + p->spec.k;
  v.blurred = allocate_or_die(columns * sizeof *v.x);
  for (role weight = GATE; weight <= DOWN; weight++) {
    if (!problem_is_quantized(p, weight)) continue;
    v.quantized[weight] = quantized_for_reference(p, weight);
    v.inputs[weight] = allocate_or_die(columns * sizeof(x_forms));
  }
  return v;
}

static void view_free(view *v) {
  for (role weight = GATE; weight <= DOWN; weight++) free(v->inputs[weight]);
  free(v->blurred);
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

static const interval *input_for(const view *v, role weight, const interval *x) {
  const problem_spec *s = &v->p->spec;
  const tensor *w = &v->p->tensors[weight];
  const bool decides = weight == ROUTER || weight == SHARED_GATE;
  if (s->x_rounding == X_KEPT || w->dtype == s->dtype || decides) return x;
  for (int64_t i = 0; i < w->columns; i++) {
    const interval rounded = interval_rounded(w->dtype, x[i]);
    v->blurred[i] = (interval){fmin(x[i].low, rounded.low), fmax(x[i].high, rounded.high)};
  }
  return v->blurred;
}

static double bias_of(const view *v, role weight, int64_t column) {
  const role addend = weight <= DOWN ? weight - GATE + GATE_ADDEND : ROUTER_BIAS;
  const ffn_dtype dtype = weight <= ROUTER ? v->p->tensors[addend].dtype : 0;
  return dtype ? read_element(dtype, problem_expert_element(v->p, addend, v->expert, column, 0), 0) : 0;
}

// scale · x · a row of the weight + its bias
static interval project(const view *v, role weight, const interval *x, int64_t column, double scale) {
  const problem *p = v->p;
  const tensor *w = &p->tensors[weight];
  const double bias = bias_of(v, weight, column);
  if (!problem_is_quantized(p, weight)) {
    const void *row = problem_expert_element(p, weight, v->expert, column, 0);
    return reference_dot(input_for(v, weight, x), w->dtype, row, w->column_stride, w->columns, scale, 1, bias);
  }
  reference_decode_row(&v->quantized[weight], v->expert, column, v->row);
  const interval sum = reference_quantized_dot(v->inputs[weight], p->spec.dtype, rounding_for(p, weight), v->row,
                                               w->columns, bias / scale);
  return (interval){scale * sum.low, scale * sum.high};  // tests give only positive powers of two
}

static interval gemm_at(const view *v, int64_t column) {
  const problem_spec *s = &v->p->spec;
  const tensor *b = &v->p->tensors[GATE];
  const double c = s->beta == 0 ? 0 : value_at(v->p, GATE_ADDEND, v->token, column);
  return reference_dot(v->x, b->dtype, problem_element(v->p, GATE, column, 0), b->column_stride,
                       s->alpha == 0 ? 0 : b->columns, s->alpha, s->beta, c);
}

// `first` is a gate or a lone weight, and the role after it is up.
static interval activated(const view *v, role first, int64_t column) {
  const problem_spec *s = &v->p->spec;
  const interval up = s->ungated ? exactly(1) : project(v, first + 1, v->x, column, 1);
  return reference_gate(s->dtype, s->activation, s->rounding, project(v, first, v->x, column, 1), up);
}

static void prepare_x(const view *v) {
  prepare_input(v, GATE, v->x);
  prepare_input(v, UP, v->x);
}

static void fill_hidden(const view *v, role first) {
  for (int64_t i = 0; i < v->p->tensors[first].rows; i++)
    v->hidden[i] = interval_rounded(v->p->spec.dtype, activated(v, first, i));
  prepare_input(v, first + 2, v->hidden);
}

static const char *check_result(const view *v, int64_t column, interval value) {
  if (v->p->spec.has_residual) value = reference_add(value, value_at(v->p, RESIDUAL, v->token, column));
  return check_element(v->p, v->token, column, interval_rounded(v->p->spec.out_dtype, value));
}

// False if float32 could choose either way.
static bool find_choices(const view *v, int64_t *ids, interval *weights) {
  const problem_spec *s = &v->p->spec;
  if (s->op == OP_MOE) {
    for (int64_t choice = 0; choice < s->top_k; choice++) {
      ids[choice] = routing_expert(v->p, v->token, choice);
      weights[choice] = exactly(value_at(v->p, WEIGHTS, v->token, choice));
    }
    return true;
  }
  interval *logits = allocate_or_die((size_t)s->experts * sizeof *logits);
  for (int64_t i = 0; i < s->experts; i++)
    logits[i] = interval_rounded(s->logits_dtype ? s->logits_dtype : FFN_FLOAT32, project(v, ROUTER, v->x, i, 1));
  const bool is_clear = choose_experts(v->p, logits, ids, weights);
  free(logits);
  return is_clear;
}

static interval share_of_shared_expert(const view *v) {
  if (!v->p->spec.has_shared_gate) return exactly(1);
  interval share = project(v, SHARED_GATE, v->x, 0, 1);
  reference_scores(FFN_SIGMOID, &share.low, 1);
  reference_scores(FFN_SIGMOID, &share.high, 1);
  return interval_widened(share, SCORE_TOLERANCE * share.high);
}

// Writes an expert's result to every `stride`th of the rows.
static void run_expert(const view *v, role first, interval *rows, int64_t stride) {
  prepare_x(v);
  fill_hidden(v, first);
  for (int64_t i = 0; i < v->p->spec.down_rows; i++)
    rows[i * stride] = interval_rounded(v->p->spec.out_dtype, project(v, first + 2, v->hidden, i, 1));
}

static const char *check_mixture(view v) {
  const problem_spec *s = &v.p->spec;
  const int64_t terms = s->top_k + 1;
  interval *rows = allocate_or_die((size_t)(terms * s->down_rows) * sizeof *rows);  // [column][term]
  interval *weights = allocate_or_die((size_t)terms * sizeof *weights);
  int64_t *ids = allocate_or_die((size_t)terms * sizeof *ids), used = 0;
  const bool is_clear = find_choices(&v, ids, weights);
  for (int64_t choice = 0; is_clear && choice < s->top_k; choice++) {
    if ((v.expert = ids[choice]) < 0) continue;
    run_expert(&v, GATE, rows + used, terms);
    weights[used++] = weights[choice];
  }
  if (s->op == OP_MOE_BLOCK && s->shared_n) {
    v.expert = 0;
    run_expert(&v, SHARED_EXPERT_GATE, rows + used, terms);
    weights[used++] = share_of_shared_expert(&v);
  }
  const char *fault = NULL;
  for (int64_t i = 0; is_clear && i < s->down_rows && !fault; i++)
    fault = check_result(&v, i, reference_mix(rows + i * terms, weights, used));
  free(ids);
  free(weights);
  free(rows);
  return fault;
}

static void normalize_x(const view *v, bool defers_factor) {
  const problem *p = v->p;
  const problem_spec *s = &p->spec;
  double *gains = allocate_or_die(2 * (size_t)s->k * sizeof *gains), *biases = gains + s->k;
  for (int64_t i = 0; i < s->k; i++) {
    gains[i] =
        s->norm == NORM_BARE ? 1 : round_to(FFN_FLOAT32, value_at(p, NORM_WEIGHT, i, 0) + (s->norm == NORM_OFFSET));
    biases[i] = s->norm == NORM_LAYER ? value_at(p, NORM_BIAS, i, 0) : 0;
  }
  const norm_definition norm = {
      .centres = s->norm >= NORM_LAYER,
      .step_dtype = s->rounding == FFN_ROUND_STEPWISE && s->norm == NORM_RMS ? s->dtype : FFN_FLOAT32,
      .dtype = s->dtype,
      .defers_factor = defers_factor,
      .epsilon = s->norm == NORM_OFFSET ? UNUSUAL_EPSILON : 1e-6F,
      .gains = gains,
      .biases = biases};
  reference_norm(&norm, v->x, s->k);
  free(gains);
}

// Before the residual and the last rounding.
static interval value_in(const view *v, int64_t column) {
  const problem_spec *s = &v->p->spec;
  const bool interleaved = s->layout == LAYOUT_INTERLEAVED;
  if (s->op == OP_ACT_AND_MUL)
    return reference_gate(s->dtype, s->activation, s->rounding, v->x[interleaved ? 2 * column : column],
                          v->x[interleaved ? 2 * column + 1 : s->n + column]);
  if (s->op == OP_GEMM) return gemm_at(v, column);
  if (s->op == OP_MLP) return project(v, DOWN, v->hidden, column, s->alpha != 0 ? s->alpha : 1);
  return s->op == OP_GATED_LINEAR || s->ungated ? activated(v, GATE, column) : project(v, GATE, v->x, column, 1);
}

// Checks every `step`th column of a token, from `first`, and the last.
static const char *check_token(view v, int64_t first, int64_t step, bool defers_factor) {
  const problem_spec *s = &v.p->spec;
  const int64_t columns = v.p->tensors[OUT].columns;
  for (int64_t i = 0; i < s->k; i++) v.x[i] = exactly(value_at(v.p, X, v.token, i));
  if (s->norm) normalize_x(&v, defers_factor);
  if (problem_mixes(s)) return check_mixture(v);
  if (s->op == OP_GROUPED_LINEAR && (v.expert = routing_expert(v.p, v.token, 0)) < 0) return NULL;
  prepare_x(&v);
  if (s->op == OP_MLP) fill_hidden(&v, GATE);
  const char *fault = NULL;
  for (int64_t column = 0; column < columns && !fault; column++)
    if (column % step == first || column == columns - 1) fault = check_result(&v, column, value_in(&v, column));
  return fault;
}

const char *check_products(const problem *p, double budget) {
  const problem_spec *s = &p->spec;
  if (problem_is_quantized(p, GATE) || problem_is_quantized(p, UP)) budget /= DECODING_COST;
  const bool whole_rows = problem_has_down(s);  // it needs a token's whole hidden row, so it skips only tokens
  const double excess = (double)s->m * (double)s->n * (double)((s->op == OP_ACT_AND_MUL ? 0 : s->k) + ELEMENT_COST) *
                        (1 + whole_rows + problem_has_pair(s)) * (problem_mixes(s) ? (double)s->top_k : 1) / budget;
  // Odd steps reach every position within a tile.
  const int64_t token_step = (int64_t)fmin(whole_rows ? excess : sqrt(excess), (double)s->m) | 1;
  const int64_t column_step = whole_rows ? 1 : (int64_t)(excess / (double)token_step) | 1;
  view v = view_new(p);
  const char *fault = NULL;
  const bool may_defer_factor = s->norm == NORM_RMS && s->dtype == FFN_BFLOAT16 && s->rounding == FFN_ROUND_ONCE;
  for (v.token = s->m - 1; v.token >= 0 && !fault; v.token -= token_step) {
    const int64_t first = v.token / token_step % column_step;
    fault = check_token(v, first, column_step, false);
    if (fault && may_defer_factor) fault = check_token(v, first, column_step, true);
  }
  view_free(&v);
  return fault;
}
