#include "reference/quantized_dot.h"

#include <math.h>

// libm's fmin and fmax are calls, and these loops are most of a test's time.
static double smaller(double a, double b) { return a < b ? a : b; }
static double larger(double a, double b) { return a > b ? a : b; }
static double magnitude(interval value) { return larger(-value.low, value.high); }
static interval hull(interval a, interval b) { return (interval){smaller(a.low, b.low), larger(a.high, b.high)}; }

static void round_run_to_int8(x_forms *run, int64_t count) {
  static const double NEAR_A_TIE = 0x1p-13;  // in steps: a float32 quotient may fall on either side
  interval largest = exactly(0);
  for (int64_t i = 0; i < count; i++) {
    largest.low = larger(largest.low, larger(run[i].kept.low, -run[i].kept.high));
    largest.high = larger(largest.high, magnitude(run[i].kept));
  }
  const double step = largest.high / 127, furthest = (0.5 + NEAR_A_TIE) * step;
  for (int64_t i = 0; i < count; i++) {
    const interval x = run[i].kept;
    if (largest.low == largest.high && step > 0)
      run[i].int8 = (interval){step * rint(x.low / step - NEAR_A_TIE), step * rint(x.high / step + NEAR_A_TIE)};
    else
      run[i].int8 = (interval){x.low - furthest, x.high + furthest};
  }
}

void reference_prepare_x(const interval *x, const ffn_weight *weight, int64_t expert, x_forms *forms) {
  const int64_t k = weight->columns;
  for (int64_t i = 0; i < k; i++) {
    forms[i].kept = x[reference_logical_column(weight, expert, i)];
    forms[i].bfloat16 = interval_rounded(FFN_BFLOAT16, forms[i].kept);
  }
  for (int64_t i = 0; i < k; i += X_RUN) round_run_to_int8(forms + i, k - i < X_RUN ? k - i : X_RUN);
}

static void add_product(interval *sum, interval x, double w) {
  sum->low += smaller(x.low * w, x.high * w);
  sum->high += larger(x.low * w, x.high * w);
}

// A decoder may be off in float32's last place, and so round a tie either way. None may round a weight to infinity.
static void add_rounded_product(interval *sum, interval x, ffn_dtype dtype, double w) {
  const double rounded = round_to(dtype, w);
  if (rounded == w || isinf(rounded)) {
    add_product(sum, x, w);
    return;
  }
  interval by_nearest = exactly(0), by_other = exactly(0);
  add_product(&by_nearest, x, rounded);
  add_product(&by_other, x, round_to(dtype, w + copysign(0x1p-22 * w, w - rounded)));
  sum->low += smaller(by_nearest.low, by_other.low);
  sum->high += larger(by_nearest.high, by_other.high);
}

static interval sum_of_run(const x_forms *x, ffn_dtype x_dtype, x_rounding rounding, const decoded *weight,
                           int64_t count) {
  interval kept = exactly(0), narrow_weight = kept, int8 = kept, bfloat16 = kept;
  for (int64_t i = 0; i < count; i++) {
    const double w = weight[i].value;
    add_product(&kept, x[i].kept, w);
    if (x_dtype != FFN_FLOAT32) add_rounded_product(&narrow_weight, x[i].kept, x_dtype, w);
    if (rounding >= X_MAY_BE_INT8) add_product(&int8, x[i].int8, w);
    if (rounding == X_MAY_BE_INT8_OR_BFLOAT16) add_rounded_product(&bfloat16, x[i].bfloat16, FFN_BFLOAT16, w);
  }
  if (!isfinite(kept.low)) return kept;
  if (x_dtype != FFN_FLOAT32) kept = hull(kept, narrow_weight);
  if (rounding >= X_MAY_BE_INT8) kept = hull(kept, int8);
  return rounding == X_MAY_BE_INT8_OR_BFLOAT16 ? hull(kept, bfloat16) : kept;
}

// Whether every product of a run is a whole number, however it is taken apart.
static bool is_whole_run(const x_forms *x, x_rounding rounding, const decoded *weight, int64_t count) {
  double largest = 0;
  for (int64_t i = 0; i < count; i++) {
    if (!is_whole(x[i].kept.low) || x[i].kept.low != x[i].kept.high) return false;
    if (!is_whole(weight[i].value) || !is_whole(weight[i].reach)) return false;
    largest = larger(largest, magnitude(x[i].kept));
  }
  return rounding == X_KEPT || largest == 0 || largest == 127;
}

interval reference_quantized_dot(const x_forms *x, ffn_dtype x_dtype, x_rounding rounding, const decoded *weight,
                                 int64_t k, double bias) {
  interval sum = exactly(bias);
  bool whole = is_whole(bias);
  for (int64_t i = 0; i < k; i += X_RUN) {
    const int64_t count = k - i < X_RUN ? k - i : X_RUN;
    const interval run = sum_of_run(x + i, x_dtype, rounding, weight + i, count);
    sum = (interval){sum.low + run.low, sum.high + run.high};
    whole = whole && is_whole_run(x + i, rounding, weight + i, count);
  }
  double size = fabs(bias);
  for (int64_t i = 0; i < k; i++) size += magnitude(x[i].kept) * weight[i].reach;
  return interval_widened(sum, error_of_sum(k, size, whole));
}
