// Checks that the chosen experts are the best, up to what float32 scores can tell apart, and their weights.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "harness/check.h"
#include "harness/routing.h"

static const double TOLERANCE = 4e-6;  // relative, of a score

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
  const double own = group_score(s, biased, group), slack = (perhaps ? -2 : 2) * TOLERANCE;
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
      if (open[i] && (ties || biased[i] > biased[id] + TOLERANCE * (scores[i] + fabs(biased[i]))))
        return complain("token %" PRId64 " chose %" PRId64 " before %" PRId64, token, id, i);
    }
    sum += scores[id];
  }
  const char *fault = NULL;
  for (int64_t place = 0; place < s->top_k && !fault; place++) {
    const double weight = s->alpha * scores[routing_index(p, IDS, token, place)] / (s->renormalize ? sum + 1e-20 : 1);
    fault = check_element(p, token, place, (interval){weight * (1 - TOLERANCE), weight * (1 + TOLERANCE)});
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
