// Checks the transform against float64. A built-in M is read off the scalar kernel's transform of an identity matrix;
// the tests pin the matrices themselves separately.
#include <math.h>
#include <stdlib.h>

#include "harness/check.h"

static void find_matrix(const problem *p, double *matrix) {
  const int64_t order = p->spec.order;
  float *columns = allocate_or_die((size_t)(order * order) * sizeof *columns);
  for (int64_t i = 0; i < order * order; i++) columns[i] = i / order == i % order;
  const ffn_matrix square = ffn_dense_matrix(columns, FFN_FLOAT32, order, order);
  const ffn_hadamard_args args = {
      .size = sizeof args, .family = p->spec.family, .x = square, .scale = 1, .order = order, .out = square};
  if (!p->spec.addend_dtype &&
      ffn_hadamard(&(ffn_context){.size = sizeof(ffn_context), .max_tier = FFN_TIER_SCALAR}, &args))
    die("%s", ffn_last_error());
  for (int64_t a = 0; a < order; a++)
    for (int64_t b = 0; b < order; b++)
      matrix[p->spec.transpose_a ? b * order + a : a * order + b] =
          p->spec.addend_dtype ? value_at(p, GATE, a, b) : columns[b * order + a];
  free(columns);
}

const char *check_hadamard(const problem *p, double budget) {
  const problem_spec *s = &p->spec;
  if (s->m == 0 || s->n == 0) return NULL;
  const int64_t length = s->block ? s->block : s->n, runs_per_row = s->n / length, runs = s->m * runs_per_row;
  const int64_t step = (int64_t)((double)(runs * length) * (double)(s->order + 30) / budget) | 1;
  double *matrix = allocate_or_die((size_t)(s->order * s->order + length) * sizeof *matrix),
         *x = matrix + s->order * s->order;
  interval *expected = allocate_or_die((size_t)length * sizeof *expected);
  find_matrix(p, matrix);
  const char *fault = NULL;
  for (int64_t run = runs - 1; run >= 0 && !fault; run -= step) {
    const int64_t row = run / runs_per_row, first = run % runs_per_row * length;
    for (int64_t i = 0; i < length; i++) x[i] = value_at(p, X, row, first + i);
    reference_hadamard(x, length, matrix, s->order, s->alpha, expected);
    for (int64_t i = 0; i < length && !fault; i++)
      fault = check_element(p, row, first + i, interval_rounded(s->dtype, expected[i]));
  }
  free(expected);
  free(matrix);
  return fault;
}
