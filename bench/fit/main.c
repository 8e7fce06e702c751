// ffnkit-fit: fits the constants of the wgmma kernel's cost model to this GPU, and prints them for FFN_WGMMA_COSTS.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/fit/measure.h"

#define CONSTANT(name, streamed, cached) {#name, offsetof(ffn_wgmma_costs, name)},
static const struct {
  const char *name;
  size_t offset;
} constants[] = {FFN_WGMMA_COSTS(CONSTANT)};

static double *constant_in(ffn_wgmma_costs *costs, int i) { return (double *)((char *)costs + constants[i].offset); }

typedef struct {
  double misfit;       // the variance of log(estimate / time) among a product's shapes, since only their order counts
  double drift;        // the square of its mean, which keeps the estimates in microseconds
  double loss, worst;  // the chosen shape's time over the best one's, less 1
} quality;

static quality judge_product(const ffn_wgmma_costs *costs, const ffn_wgmma_chip *chip, const timed_product *timed) {
  double sum = 0, squares = 0, best = INFINITY, lowest_estimate = INFINITY, chosen = 0;
  for (int i = 0; i < timed->count; i++) {
    const double estimate = ffn_wgmma_microseconds(costs, chip, &timed->product, &timed->shapes[i]);
    const double time = timed->microseconds[i], error = log(estimate / time);
    sum += error;
    squares += error * error;
    best = fmin(best, time);
    if (estimate < lowest_estimate) chosen = time;
    lowest_estimate = fmin(lowest_estimate, estimate);
  }
  const double mean = sum / timed->count;
  return (quality){squares / timed->count - mean * mean, mean * mean, chosen / best - 1, chosen / best - 1};
}

static quality judge(const ffn_wgmma_costs *costs, const timings *all) {
  quality total = {0};
  for (int i = 0; i < all->count; i++) {
    const quality one = judge_product(costs, &all->chip, &all->products[i]);
    total.misfit += one.misfit / all->count;
    total.drift += one.drift / all->count;
    total.loss += one.loss / all->count;
    total.worst = fmax(total.worst, one.worst);
  }
  return total;
}

// The loss alone changes in jumps, which would leave the search nothing to follow.
static double objective(const ffn_wgmma_costs *costs, const timings *all) {
  const quality q = judge(costs, all);
  return q.misfit + q.drift / 10 + q.loss / 4;
}

// Scales one constant at a time, by ever smaller factors.
static ffn_wgmma_costs fit(ffn_wgmma_costs costs, const timings *all) {
  enum { ROUNDS = 40 };
  double best = objective(&costs, all);
  for (int round = 0; round < ROUNDS; round++) {
    const double step = 1 + 0.3 * pow(0.9, round);
    for (int i = 0; i < 2 * FFN_COUNT(constants); i++) {
      ffn_wgmma_costs trial = costs;
      *constant_in(&trial, i / 2) *= i % 2 ? step : 1 / step;
      const double value = objective(&trial, all);
      if (value < best) costs = trial;
      best = fmin(best, value);
    }
  }
  return costs;
}

static void report(const char *label, const ffn_wgmma_costs *costs, const timings *all) {
  const quality q = judge(costs, all);
  printf("%s: the chosen shape is %.1f%% slower than the best on average, and %.1f%% at worst\n", label, 100 * q.loss,
         100 * q.worst);
}

int main(int count, char **arguments) {
  const bool cached = count == 2 && strcmp(arguments[1], "--cached") == 0;
  if (count > 1 && !cached) return fputs("Usage: ffnkit-fit [--cached]\n", stderr), 2;
  const timings all = measure_all(cached);
  const ffn_wgmma_costs *built = ffn_wgmma_costs_for(&all.products[0].product);
  printf("%d products, at %.0f MHz and %.3f TB/s\n", all.count, all.chip.clock_mhz, all.chip.memory_bytes_per_us / 1e6);
  report("as built", built, &all);
  ffn_wgmma_costs fitted = fit(*built, &all);
  report("refitted", &fitted, &all);
  for (int i = 0; i < FFN_COUNT(constants); i++) printf("  %s %.4g\n", constants[i].name, *constant_in(&fitted, i));
  free(all.products);
  return 0;
}
