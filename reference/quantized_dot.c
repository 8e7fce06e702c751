#include "reference/quantized_dot.h"

#include <math.h>

// libm's fmin and fmax are calls, and these loops are most of a test's time.
static double smaller(double a, double b) { return a < b ? a : b; }
static double larger(double a, double b) { return a > b ? a : b; }
static double magnitude(interval value) { return larger(-value.low, value.high); }
static interval hull(interval a, interval b) { return (interval){smaller(a.low, b.low), larger(a.high, b.high)}; }

static const double NEAR_A_TIE = 0x1p-13;  // in steps: a float32 quotient may fall on either side

static interval largest_magnitude(const x_forms *run, int64_t count) {
  interval largest = exactly(0);
  for (int64_t i = 0; i < count; i++) {
    largest.low = larger(largest.low, larger(run[i].kept.low, -run[i].kept.high));
    largest.high = larger(largest.high, magnitude(run[i].kept));
  }
  return largest;
}

static void round_run_to_int8(x_forms *run, int64_t count) {
  const interval largest = largest_magnitude(run, count);
  const double step = largest.high / 127, furthest = (0.5 + NEAR_A_TIE) * step;
  for (int64_t i = 0; i < count; i++) {
    const interval x = run[i].kept;
    if (largest.low == largest.high && step > 0)
      run[i].int8 = (interval){step * rint(x.low / step - NEAR_A_TIE), step * rint(x.high / step + NEAR_A_TIE)};
    else
      run[i].int8 = (interval){x.low - furthest, x.high + furthest};
  }
}

// Between E4M3's neighbouring values, around this one.
static double e4m3_step(double code) { return fabs(code) < 0x1p-6 ? 0x1p-9 : ldexp(1, ilogb(code) - 3); }

static double nearest_e4m3(double code, double nudge) { return e4m3_step(code) * rint(code / e4m3_step(code) + nudge); }

static void round_run_to_e4m3(x_forms *run, int64_t count) {
  const interval largest = largest_magnitude(run, count);
  const double scale = larger(largest.high / 448, 0x1p-126);
  for (int64_t i = 0; i < count; i++) {
    const interval x = run[i].kept;
    if (!isfinite(x.low) || !isfinite(scale))
      run[i].e4m3 = exactly(NAN);
    else if (largest.low == largest.high)
      run[i].e4m3 = (interval){scale * nearest_e4m3(x.low / scale, -NEAR_A_TIE),
                               scale * nearest_e4m3(x.high / scale, NEAR_A_TIE)};
    else
      run[i].e4m3 = interval_widened(x, (0.5 + NEAR_A_TIE) * larger(magnitude(x) / 8, 0x1p-9 * scale));
  }
}

void reference_prepare_x(const interval *x, const ffn_weight *weight, int64_t expert, x_forms *forms) {
  const int64_t k = weight->columns;
  for (int64_t i = 0; i < k; i++) {
    forms[i].kept = x[reference_logical_column(weight, expert, i)];
    forms[i].bfloat16 = interval_rounded(FFN_BFLOAT16, forms[i].kept);
  }
  for (int64_t i = 0; i < k; i += X_RUN) round_run_to_int8(forms + i, k - i < X_RUN ? k - i : X_RUN);
  for (int64_t i = 0; i < k && weight->dtype == FFN_FP8; i += E4M3_RUN)
    round_run_to_e4m3(forms + i, k - i < E4M3_RUN ? k - i : E4M3_RUN);
}

static void add_product(interval *sum, interval x, double w) {
  sum->low += smaller(x.low * w, x.high * w);
  sum->high += larger(x.low * w, x.high * w);
}

// No kernel may round a weight to infinity. One beyond the type's range keeps as many bits as those within it.
static double round_weight(ffn_dtype dtype, double w) {
  const double rounded = round_to(dtype, w);
  return isinf(rounded) && isfinite(w) ? ldexp(round_to(dtype, ldexp(w, -ilogb(w))), ilogb(w)) : rounded;
}

// A decoder may be off in float32's last place, and so round a tie either way.
static void add_rounded_product(interval *sum, interval x, ffn_dtype dtype, double w) {
  const double rounded = round_weight(dtype, w);
  if (rounded == w) {
    add_product(sum, x, w);
    return;
  }
  interval by_nearest = exactly(0), by_other = exactly(0);
  add_product(&by_nearest, x, rounded);
  add_product(&by_other, x, round_weight(dtype, w + copysign(0x1p-22 * w, w - rounded)));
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

static interval dot_in_runs_of_32(const x_forms *x, ffn_dtype x_dtype, x_rounding rounding, const decoded *weight,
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

// Whether x is whole numbers that rounding leaves as they are, under a scale that is a power of two.
static bool is_whole_e4m3_run(const x_forms *x, const decoded *weight, int64_t count) {
  const double largest = largest_magnitude(x, count).high;
  return is_whole_run(x, X_KEPT, weight, count) && (largest == 0 || largest == 7 || largest == 14);
}

// FP8 tensor cores add 32 products to a run's sum at once. They cut those, the old sum and the new one to 13 bits below
// the leading bit of the largest. Clears `exact` unless that loses nothing.
static interval sum_of_e4m3_run(const x_forms *x, const decoded *weight, int64_t count, bool *exact) {
  enum { AT_ONCE = 32 };
  const bool whole = is_whole_e4m3_run(x, weight, count);
  interval sum = exactly(0);
  for (int64_t first = 0; first < count; first += AT_ONCE) {
    double largest = magnitude(sum);
    for (int64_t i = first; i < first + AT_ONCE && i < count; i++) {
      add_product(&sum, x[i].e4m3, weight[i].value);
      largest = larger(largest, magnitude(x[i].e4m3) * fabs(weight[i].value));
    }
    largest = larger(largest, magnitude(sum));
    if (whole && largest < 0x1p14) continue;
    sum = interval_widened(sum, (AT_ONCE + 2) * 0x1p-13 * largest);
    *exact = false;
  }
  return sum;
}

static interval dot_in_e4m3(const x_forms *x, const decoded *weight, int64_t k, double bias) {
  interval sum = exactly(bias);
  double size = fabs(bias);
  bool exact = is_whole(bias);
  for (int64_t i = 0; i < k; i += E4M3_RUN) {
    const interval run = sum_of_e4m3_run(x + i, weight + i, k - i < E4M3_RUN ? k - i : E4M3_RUN, &exact);
    sum = (interval){sum.low + run.low, sum.high + run.high};
    size += magnitude(run);
  }
  return interval_widened(sum, error_of_sum(k, size, exact));
}

interval reference_quantized_dot(const x_forms *x, ffn_dtype x_dtype, x_rounding rounding, const decoded *weight,
                                 int64_t k, double bias) {
  if (!permits_e4m3(rounding)) return dot_in_runs_of_32(x, x_dtype, rounding, weight, k, bias);
  if (rounding == X_IS_E4M3) return dot_in_e4m3(x, weight, k, bias);
  const interval kept = dot_in_runs_of_32(x, x_dtype, X_KEPT, weight, k, bias);
  return isfinite(kept.low) ? hull(kept, dot_in_e4m3(x, weight, k, bias)) : kept;
}
