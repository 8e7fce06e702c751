// The operations in float64. Each gives the interval that a correct float32 implementation must land in. Where the
// arithmetic is exact, as it is for small integers, the interval is one number and the check is bit for bit.
#pragma once

#include <stdbool.h>

#include "reference/numbers.h"

typedef struct {
  double low, high;
} interval;

static inline interval exactly(double value) { return (interval){value, value}; }
interval interval_rounded(ffn_dtype dtype, interval value);
bool interval_contains(interval expected, double value);  // NaN matches only NaN
interval interval_widened(interval value, double error);

static inline bool is_whole(double value) {
  return value > -0x1p24 && value < 0x1p24 && value == (double)(int32_t)value;
}

// How far off a float32 sum of k products may be, given the sum of their sizes and whether all are whole numbers.
double error_of_sum(int64_t k, double size, bool whole);

// alpha · Σ x[i] · weight[i · stride] + beta · addend
interval reference_dot(const interval *x, ffn_dtype dtype, const void *weight, int64_t stride, int64_t k, double alpha,
                       double beta, double addend);

// The gate of any of the table's activations, with an up value of 1.
double reference_activation(int32_t function, double g);

// The gate's result, before its last rounding. `dtype` is what stepwise rounding rounds to.
interval reference_gate(ffn_dtype dtype, ffn_activation activation, ffn_rounding rounding, interval g, interval u);

// Σ weights[i] · rows[i]
interval reference_mix(const interval *rows, const interval *weights, int64_t count);

// value + addend, where a float32 value may or may not have been rounded first.
interval reference_add(interval value, double addend);

typedef struct {
  bool centres;
  ffn_dtype step_dtype, dtype;  // that it is rounded to before the gains, and at the end
  bool defers_factor;           // then x times the gain is what is rounded; for an RMS norm with no bias
  double epsilon;
  const double *gains, *biases;  // the first include any offset
} norm_definition;

// Overwrites a row of exact values with its norm.
void reference_norm(const norm_definition *norm, interval *x, int64_t length);

// Turns logits into scores.
void reference_scores(int32_t scoring, double *values, int64_t count);

// scale · (matrix ⊗ S) x, which overwrites x. The matrix is dense and order × order.
void reference_hadamard(double *x, int64_t length, const double *matrix, int64_t order, double scale, interval *result);
