#include "harness/routing.h"

#include <stdlib.h>
#include <string.h>

#include "harness/random.h"

int64_t routing_index(const problem *p, role which, int64_t row, int64_t column) {
  const void *element = problem_element(p, which, row, column);
  return p->tensors[which].dtype == FFN_INT64 ? *(const int64_t *)element : *(const int32_t *)element;
}

static void set_index(const problem *p, role which, int64_t row, int64_t column, int64_t value) {
  void *element = problem_element(p, which, row, column);
  if (p->tensors[which].dtype == FFN_INT64)
    *(int64_t *)element = value;
  else
    *(int32_t *)element = (int32_t)value;
}

static int64_t largest_index(const problem *p) { return p->spec.index_dtype == FFN_INT64 ? INT64_MAX : INT32_MAX; }

static int64_t wild_id(const problem *p, uint64_t *state) {
  const int64_t experts = p->spec.experts, wraps = p->spec.index_dtype == FFN_INT64 ? INT64_C(1) << 32 : -experts;
  const int64_t invalid[] = {-1, experts, largest_index(p), -largest_index(p) - 1, wraps};
  const int64_t id = random_between(state, 0, random_between(state, 0, experts - 1));  // the lowest are busiest
  return random_bits(state) % 5 == 0 || routing_avoids(&p->spec, id) ? invalid[random_bits(state) % 5] : id;
}

static void fill_ids(const problem *p, uint64_t *state) {
  const problem_spec *s = &p->spec;
  for (int64_t token = 0; token < s->m; token++)
    for (int64_t choice = 0; choice < s->top_k; choice++) {
      int64_t id = s->routing == ROUTING_WILD ? wild_id(p, state) : s->experts - 1;
      for (bool repeated = s->routing == ROUTING_EVEN; repeated;) {
        id = random_between(state, 0, s->experts - 1);
        repeated = false;
        for (int64_t i = 0; i < choice && choice < s->experts; i++) repeated |= routing_index(p, IDS, token, i) == id;
      }
      set_index(p, IDS, token, choice, id);
    }
}

static void fill_boundaries(const problem *p, uint64_t *state) {
  const problem_spec *s = &p->spec;
  int64_t *counts = memset(allocate_or_die((size_t)s->experts * 8), 0, (size_t)s->experts * 8), end = 0;
  for (int64_t row = 0; row < s->m; row++)
    counts[s->routing == ROUTING_EVEN ? random_between(state, 0, s->experts - 1) : s->experts / 2]++;
  set_index(p, IDS, 0, 0, 0);
  for (int64_t expert = 0; expert < s->experts; expert++) set_index(p, IDS, 0, expert + 1, end += counts[expert]);
  free(counts);
}

// Groups run backwards, with gaps. The first starts before the rows and the last ends long after them.
static void fill_wild_groups(const problem *p, uint64_t *state) {
  const problem_spec *s = &p->spec;
  int64_t start = -2;
  for (int64_t expert = s->experts - 1; expert >= 0; expert--) {
    const int64_t drawn = random_between(state, -1, 2 * s->m / s->experts + 1);
    const int64_t count = expert == 0 ? largest_index(p) : routing_avoids(s, expert) ? -largest_index(p) : drawn;
    set_index(p, IDS, 0, expert, start);
    set_index(p, COUNTS, 0, expert, count);
    if (expert > 0) start += (count > 0 ? count : 0) + (random_bits(state) % 4 == 0);
  }
}

void routing_fill(const problem *p, uint64_t seed) {
  if (p->spec.op == OP_MOE) fill_ids(p, &seed);
  if (p->spec.op == OP_GROUPED_LINEAR) (p->tensors[COUNTS].dtype ? fill_wild_groups : fill_boundaries)(p, &seed);
}

int64_t routing_expert(const problem *p, int64_t token, int64_t choice) {
  if (p->spec.op == OP_MOE) {
    const int64_t id = routing_index(p, IDS, token, choice);
    return id < p->spec.experts ? id : -1;
  }
  for (int64_t expert = 0; expert < p->spec.experts; expert++) {
    const int64_t first = routing_index(p, IDS, 0, expert);
    if (token >= first && (p->tensors[COUNTS].dtype ? token - first < routing_index(p, COUNTS, 0, expert)
                                                    : token < routing_index(p, IDS, 0, expert + 1)))
      return expert;
  }
  return -1;
}

int64_t routing_experts_used(const problem *p) {
  bool used[FFN_MAX_EXPERTS] = {0};
  int64_t count = 0;
  for (int64_t token = 0; token < p->spec.m; token++)
    for (int64_t choice = 0; choice < (p->spec.op == OP_MOE ? p->spec.top_k : 1); choice++) {
      const int64_t expert = routing_expert(p, token, choice);
      if (expert >= 0 && !used[expert]) used[expert] = true, count++;
    }
  return count;
}
