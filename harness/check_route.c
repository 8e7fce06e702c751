// Checks that the chosen experts are the best, up to what float32 scores can tell apart, and their weights.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "harness/check.h"
#include "harness/routing.h"

static double group_score(const problem_spec *s, const double *biased, int64_t group) {
  const int64_t size = s->experts / s->groups;
  double best = -INFINITY, second = -INFINITY;
  for (int64_t i = group * size; i < (group + 1) * size; i++) {
    second = fmax(second, fmin(best, biased[i]));
    best = fmax(best, biased[i]);
  }
  return s->group_scoring == FFN_GROUP_MAX || size == 1 ? best : best + second;
}

// How many other groups come before this one: surely, or with `perhaps` also within the tolerance.
static int64_t groups_ahead(const problem_spec *s, const double *biased, int64_t group, bool perhaps) {
  const double own = group_score(s, biased, group), slack = (perhaps ? -2 : 2) * SCORE_TOLERANCE;
  int64_t count = 0;
  for (int64_t other = 0; other < s->groups; other++)
    count += other != group && group_score(s, biased, other) > own + slack;
  return count;
}

static const char *check_token(const problem *p, int64_t token, double *scores, double *biased, bool *open) {
  const problem_spec *s = &p->spec;
  const int64_t size = s->experts / s->groups;
  for (int64_t i = 0; i < s->experts; i++) scores[i] = value_at(p, X, token, i);
  reference_scores(s->scoring, scores, s->experts);
  for (int64_t i = 0; i < s->experts; i++)
    biased[i] = scores[i] + (s->addend_dtype ? value_at(p, GATE_ADDEND, i, 0) : 0);
  for (int64_t i = 0; i < s->experts; i++)
    open[i] = i % size ? open[i - 1] : groups_ahead(s, biased, i / size, true) < s->top_groups;

  double sum = 0;
  for (int64_t place = 0; place < s->top_k; place++) {
    const int64_t id = routing_index(p, IDS, token, place);
    if (id < 0 || id >= s->experts || isnan(biased[id]) || groups_ahead(s, biased, id / size, false) >= s->top_groups)
      return complain("ids[%" PRId64 "][%" PRId64 "] is %" PRId64 ", which cannot be chosen", token, place, id);
    for (int64_t i = 0; i < place; i++)
      if (routing_index(p, IDS, token, i) == id)
        return complain("token %" PRId64 " chose %" PRId64 " twice", token, id);
    open[id] = false;
    for (int64_t i = 0; i < s->experts; i++) {
      const bool ties = i < id && biased[i] == biased[id];
      if (open[i] && (ties || biased[i] > biased[id] + SCORE_TOLERANCE * (scores[i] + fabs(biased[i]))))
        return complain("token %" PRId64 " chose %" PRId64 " before %" PRId64, token, id, i);
    }
    sum += scores[id];
  }
  const char *fault = NULL;
  for (int64_t place = 0; place < s->top_k && !fault; place++) {
    const double weight = s->alpha * scores[routing_index(p, IDS, token, place)] / (s->renormalize ? sum + 1e-20 : 1);
    fault = check_element(p, token, place, (interval){weight * (1 - SCORE_TOLERANCE), weight * (1 + SCORE_TOLERANCE)});
  }
  return fault;
}

const char *check_route(const problem *p) {
  static _Thread_local double scores[FFN_MAX_EXPERTS], biased[FFN_MAX_EXPERTS];
  bool open[FFN_MAX_EXPERTS];
  const char *fault = check_coverage(p, IDS);
  for (int64_t token = p->spec.m - 1; token >= 0 && !fault; token -= p->spec.m / 128 | 1)
    fault = check_token(p, token, scores, biased, open);
  return fault;
}

// Takes the largest of the values out, and lowers `margin` to its lead over the next.
static int64_t take_best(double *values, int64_t count, double *margin) {
  int64_t best = 0;
  for (int64_t i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
  for (int64_t i = 0; i < count; i++)
    if (i != best) *margin = fmin(*margin, values[best] - values[i]);
  values[best] = -INFINITY;
  return best;
}

// Returns the least lead that a chosen group has.
static double close_other_groups(const problem_spec *s, double *biased) {
  static _Thread_local double scores[FFN_MAX_EXPERTS];
  double margin = INFINITY;
  for (int64_t i = 0; i < s->groups; i++) scores[i] = group_score(s, biased, i);
  for (int64_t i = 0; i < s->top_groups; i++) take_best(scores, s->groups, &margin);
  for (int64_t i = 0; i < s->experts; i++)
    if (scores[i * s->groups / s->experts] != -INFINITY) biased[i] = -INFINITY;
  return margin;
}

bool choose_experts(const problem *p, const interval *logits, int64_t *ids, interval *weights) {
  static _Thread_local double scores[FFN_MAX_EXPERTS], biased[FFN_MAX_EXPERTS];
  const problem_spec *s = &p->spec;
  double spread = 0, largest = 0, largest_biased = 0, sum = 0;
  for (int64_t i = 0; i < s->experts; i++) {
    scores[i] = (logits[i].low + logits[i].high) / 2;
    spread = fmax(spread, logits[i].high - logits[i].low);
  }
  reference_scores(s->scoring, scores, s->experts);
  for (int64_t i = 0; i < s->experts; i++) {
    biased[i] = scores[i] + (s->addend_dtype ? value_at(p, SCORE_BIAS, i, 0) : 0);
    largest = fmax(largest, scores[i]);
    largest_biased = fmax(largest_biased, fabs(biased[i]));
  }
  double margin = close_other_groups(s, biased) / 2;  // a group's score may be the sum of two
  for (int64_t place = 0; place < s->top_k; place++) sum += scores[ids[place] = take_best(biased, s->experts, &margin)];

  const double error = expm1(spread) + SCORE_TOLERANCE;  // relative, of a score or a ratio of them
  for (int64_t place = 0; place < s->top_k; place++) {
    const double weight = (s->alpha != 0 ? s->alpha : 1) * scores[ids[place]] / (s->renormalize ? sum + 1e-20 : 1);
    weights[place] = interval_widened(exactly(weight), error * weight);
  }
  return margin > 2 * (error * largest + SCORE_TOLERANCE * largest_biased);
}
