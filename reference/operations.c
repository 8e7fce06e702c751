#include "reference/operations.h"

#include <math.h>
#include <stdlib.h>

#include "src/core/activations.h"

static const double EPSILON = 0x1p-24;  // half a unit in the last place of a float32

interval interval_rounded(ffn_dtype dtype, interval value) {
  return (interval){round_to(dtype, value.low), round_to(dtype, value.high)};
}

bool interval_contains(interval expected, double value) {
  return isnan(expected.low) ? isnan(value) : expected.low <= value && value <= expected.high;
}

interval interval_widened(interval value, double error) {
  return isfinite(error) ? (interval){value.low - error, value.high + error} : value;
}

static double magnitude(interval value) { return fmax(fabs(value.low), fabs(value.high)); }
static interval between(double a, double b) { return a < b ? (interval){a, b} : (interval){b, a}; }

// The term in √k is for tensor cores, which truncate their sums instead of rounding them.
double error_of_sum(int64_t k, double size, bool whole) {
  return whole && size < 0x1p24 ? 0 : (8 + sqrt((double)k) / 4) * EPSILON * size;
}

interval reference_dot(const interval *x, ffn_dtype dtype, const void *weight, int64_t stride, int64_t k, double alpha,
                       double beta, double addend) {
  double sum = 0, size = 0, spread = 0;
  bool whole = is_whole(alpha) && is_whole(beta) && is_whole(addend);
  for (int64_t i = 0; i < k; i++) {
    const double w = read_element(dtype, weight, i * stride), middle = (x[i].low + x[i].high) / 2;
    sum += middle * w;
    size += fabs(middle * w);
    spread += (x[i].high - middle) * fabs(w);
    whole = whole && is_whole(w) && is_whole(middle);
  }
  size = fabs(alpha) * size + fabs(beta * addend);
  return interval_widened(exactly(alpha * sum + beta * addend), error_of_sum(k, size, whole) + fabs(alpha) * spread);
}

static double sigmoid(double z) { return 1 / (1 + exp(-z)); }
static double times_gate(double g, double factor) { return factor == 0 ? 0 : g * factor; }

// The relative error of sigmoid(z) in float32: the rounding of z is magnified where it is large and negative.
static double sigmoid_error(double z) { return (12 + 4 * fmin(fmax(-z, 0), 128)) * EPSILON; }

// A function at one point, and how far off float32 may be from there on.
typedef struct {
  double value, relative_error, tail_error;
  bool has_minimum;  // between -1.3 and -0.7
} evaluation;

static evaluation exact_silu(double g) { return (evaluation){times_gate(g, sigmoid(g)), sigmoid_error(g), 0, true}; }

static evaluation exact_gelu(double g) {
  return (evaluation){times_gate(g, erfc(-g / M_SQRT2) / 2), 12 * EPSILON, g < 0 ? 3e-7 * -g : 0, true};
}

static evaluation exact_gelu_tanh(double g) {
  const double z = 2 * sqrt(2 / M_PI) * (g + 0.044715 * g * g * g);
  return (evaluation){times_gate(g, sigmoid(z)), sigmoid_error(z), 0, true};
}

static evaluation exact_relu(double g) { return (evaluation){.value = g < 0 ? 0 : g}; }
static evaluation exact_relu2(double g) { return (evaluation){.value = g < 0 ? 0 : g * g, .relative_error = EPSILON}; }

static evaluation evaluate(int32_t function, double g) {
#define EVALUATE(NAME, name) \
  if (function == FFN_##NAME) return exact_##name(g);
  FFN_ACTIVATIONS(EVALUATE, FFN_SKIP)
  abort();  // a preset, which the caller should have replaced
}

// The table's presets are all that is shared with the kernels; tests/python checks them against PyTorch.
static ffn_activation with_defaults(ffn_activation a) {
#define FILL_IN(NAME, name, FUNCTION, ALPHA, GATE_LIMIT, UP_LIMIT, UP_OFFSET) \
  if (a.function == FFN_##NAME) preset = (ffn_activation){FFN_##FUNCTION, ALPHA, GATE_LIMIT, 0, UP_LIMIT, UP_OFFSET};
  ffn_activation preset = {.function = a.function};
  FFN_ACTIVATIONS(FFN_SKIP, FILL_IN)
  return (ffn_activation){
      preset.function,   a.alpha ? a.alpha : preset.alpha,          a.gate_limit ? a.gate_limit : preset.gate_limit,
      a.activated_limit, a.up_limit ? a.up_limit : preset.up_limit, a.up_offset ? a.up_offset : preset.up_offset};
}

double reference_activation(int32_t function, double g) {
  const ffn_activation a = with_defaults((ffn_activation){.function = function});
  if (a.gate_limit && g > a.gate_limit) g = a.gate_limit;
  const double alpha = a.alpha ? a.alpha : 1;
  return evaluate(a.function, alpha * g).value / alpha * (1 + a.up_offset);
}

static interval activated(int32_t function, interval g) {
  const evaluation low = evaluate(function, g.low);
  const interval ends = between(low.value, evaluate(function, g.high).value);
  if (low.relative_error == 0) return ends;
  const double tail = fmin(low.tail_error, 2e-3 * magnitude(ends));
  // Around its minimum, it dips below the values at the interval's ends.
  const double dip = low.has_minimum && g.low < -0.7 && g.high > -1.3 ? (g.high - g.low) * (g.high - g.low) : 0;
  return interval_widened(ends, low.relative_error * magnitude(ends) + tail + dip + 0x1p-141);
}

static interval exact_product(interval a, interval b) {
  const interval by_low = between(a.low * b.low, a.high * b.low), by_high = between(a.low * b.high, a.high * b.high);
  return (interval){fmin(by_low.low, by_high.low), fmax(by_low.high, by_high.high)};
}

static interval product(interval a, interval b) { return interval_rounded(FFN_FLOAT32, exact_product(a, b)); }

static double clamp(double value, double low, double high) { return value < low ? low : value > high ? high : value; }

// A limit of zero is none.
static interval limited(interval value, double limit, bool from_below) {
  if (limit == 0) return value;
  const double low = from_below ? -limit : -INFINITY;
  return (interval){clamp(value.low, low, limit), clamp(value.high, low, limit)};
}

interval reference_gate(ffn_dtype dtype, ffn_activation activation, ffn_rounding rounding, interval g, interval u) {
  const ffn_activation a = with_defaults(activation);
  const ffn_dtype step = rounding == FFN_ROUND_STEPWISE ? dtype : FFN_FLOAT32;
  g = interval_rounded(step, limited(g, a.gate_limit, false));
  u = interval_rounded(step, limited(u, a.up_limit, true));
  u = interval_rounded(step, interval_rounded(FFN_FLOAT32, (interval){u.low + a.up_offset, u.high + a.up_offset}));
  if (a.alpha == 0 || a.alpha == 1) {
    g = activated(a.function, g);
  } else {
    const interval z = interval_rounded(step, product(g, exactly(a.alpha)));
    const interval factor = {sigmoid(z.low) * (1 - sigmoid_error(z.low)), sigmoid(z.high) * (1 + sigmoid_error(z.low))};
    g = g.high == -INFINITY ? exactly(0) : product(g, interval_rounded(step, interval_rounded(FFN_FLOAT32, factor)));
  }
  return product(interval_rounded(step, limited(g, a.activated_limit, false)), u);
}

interval reference_mix(const interval *rows, const interval *weights, int64_t count) {
  interval sum = exactly(0);
  for (int64_t i = 0; i < count; i++) {
    const interval term = exact_product(weights[i], rows[i]);
    // The product may or may not be rounded before it is added.
    const interval rounded = interval_rounded(FFN_FLOAT32, term);
    sum = interval_rounded(FFN_FLOAT32,
                           (interval){sum.low + fmin(term.low, rounded.low), sum.high + fmax(term.high, rounded.high)});
  }
  return sum;
}

interval reference_add(interval value, double addend) {
  const interval rounded = interval_rounded(FFN_FLOAT32, value);
  return interval_rounded(FFN_FLOAT32,
                          (interval){fmin(value.low, rounded.low) + addend, fmax(value.high, rounded.high) + addend});
}

void reference_norm(const norm_definition *norm, interval *x, int64_t length) {
  const double count = (double)length, relative_error = error_of_sum(length, 1, false);
  double mean = 0, mean_error = 0, variance = 0;
  for (int64_t i = 0; norm->centres && i < length; i++) {
    mean += x[i].low / count;
    mean_error += relative_error * fabs(x[i].low) / count;
  }
  for (int64_t i = 0; i < length; i++) variance += (x[i].low - mean) * (x[i].low - mean) / count;
  const double factor = 1 / sqrt(variance + norm->epsilon);
  for (int64_t i = 0; i < length; i++) {
    if (norm->defers_factor) {
      const interval gained = interval_rounded(norm->dtype, exactly(x[i].low * norm->gains[i]));
      x[i] = exact_product(gained, interval_widened(exactly(factor), relative_error * factor));
      continue;
    }
    const double exact = (x[i].low - mean) * factor;
    const interval scaled = interval_widened(exactly(exact), relative_error * fabs(exact) + mean_error * factor);
    const interval gained = exact_product(interval_rounded(norm->step_dtype, scaled), exactly(norm->gains[i]));
    x[i] = interval_rounded(norm->dtype, reference_add(gained, norm->biases[i]));
  }
}

void reference_scores(int32_t scoring, double *values, int64_t count) {
  double largest = -INFINITY, sum = 0;
  for (int64_t i = 0; i < count; i++) largest = fmax(largest, values[i]);
  for (int64_t i = 0; i < count; i++) sum += exp(values[i] - largest);
  for (int64_t i = 0; i < count; i++)
    values[i] = scoring == FFN_SIGMOID ? sigmoid(values[i]) : exp(values[i] - largest) / sum;
}

void reference_hadamard(double *x, int64_t length, const double *matrix, int64_t order, double scale,
                        interval *result) {
  const int64_t size = length / order;
  double squares = 0, total = 0, largest_factor = 0;
  bool whole = is_whole(scale);
  for (int64_t i = 0; i < length; i++) squares += x[i] * x[i], total += fabs(x[i]), whole = whole && is_whole(x[i]);
  for (int64_t i = 0; i < order * order; i++)
    largest_factor = fmax(largest_factor, fabs(matrix[i])), whole = whole && is_whole(matrix[i]);
  // Partial sums are about as large as the input's norm, and the errors of the steps add up like a random walk.
  const double steps = log2((double)size) + (double)order, reach = fabs(scale) * largest_factor;
  const double error = whole && reach * total < 0x1p24 ? 0 : 6 * sqrt(steps) * EPSILON * reach * sqrt(squares);

  for (int64_t half = 1; half < size; half *= 2)
    for (int64_t i = 0; i < length; i++) {
      if (i & half) continue;
      const double a = x[i], b = x[i + half];
      x[i] = a + b;
      x[i + half] = a - b;
    }
  for (int64_t a = 0; a < order; a++) {
    interval *sums = result + a * size;
    for (int64_t i = 0; i < size; i++) sums[i].low = 0;
    for (int64_t b = 0; b < order; b++)
      for (int64_t i = 0; i < size; i++) sums[i].low += matrix[a * order + b] * x[b * size + i];
    for (int64_t i = 0; i < size; i++) sums[i] = interval_widened(exactly(scale * sums[i].low), error);
  }
}
