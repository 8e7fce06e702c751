// Compares the output of ffn_dequantize with the reference.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "harness/check.h"
#include "harness/quantized.h"

static interval within_units(double value, int units) {
  float low = (float)value, high = low;
  for (int i = 0; i < units && isfinite(value); i++)
    low = nextafterf(low, -INFINITY), high = nextafterf(high, INFINITY);
  return (interval){low, high};
}

// In the order of the logical columns.
static void expect_row(const problem *p, int64_t expert, int64_t row, decoded *stored, interval *expected) {
  const tensor *t = &p->tensors[GATE];
  if (!problem_is_quantized(p, GATE)) {
    for (int64_t i = 0; i < t->columns; i++)
      expected[i] = exactly(read_element(t->dtype, problem_expert_element(p, GATE, expert, row, i), 0));
    return;
  }
  const ffn_weight weight = quantized_for_reference(p, GATE);
  reference_decode_row(&weight, expert, row, stored);
  for (int64_t i = 0; i < t->columns; i++)
    expected[reference_logical_column(&weight, expert, i)] =
        within_units(stored[i].value, t->dtype == FFN_NVFP4 ? 3 : 1);
}

const char *problem_check_dequantized(const problem *p, const ffn_matrix *out) {
  const tensor *t = &p->tensors[GATE];
  decoded *stored = allocate_or_die((size_t)t->columns * sizeof *stored);
  interval *row = allocate_or_die((size_t)t->columns * sizeof *row);
  const char *fault = NULL;
  for (int64_t i = 0; i < out->rows && t->columns && !fault; i++) {
    expect_row(p, i / t->rows, i % t->rows, stored, row);
    for (int64_t j = 0; j < t->columns && !fault; j++) {
      const interval expected = interval_rounded(out->dtype, row[j]);
      const double value = read_element(out->dtype, out->data, i * out->row_stride + j);
      if (!interval_contains(expected, value))
        fault = complain("out[%" PRId64 "][%" PRId64 "] is %.9g, expected %.9g to %.9g", i, j, value, expected.low,
                         expected.high);
    }
  }
  free(row);
  free(stored);
  return fault;
}
