// Walk forward from a's first byte and backward from b's last. The two meet if their steps add up to the distance.
#include "overlap.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_TRIES = 1 << 16 };

typedef struct {
  int64_t bytes, most;  // it may be taken from 0 to `most` times
} step;

typedef struct {
  step steps[2 * MAX_DIMENSIONS];  // the longest first, and no two alike
  int count, tries;
} search;

static void add_step(search *s, step added) {
  if (added.bytes == 0 || added.most == 0) return;
  int place = 0;
  while (place < s->count && s->steps[place].bytes > added.bytes) place++;
  if (place < s->count && s->steps[place].bytes == added.bytes) {
    s->steps[place].most += added.most;
    return;
  }
  memmove(&s->steps[place + 1], &s->steps[place], (size_t)(s->count++ - place) * sizeof added);
  s->steps[place] = added;
}

// Whether the steps from `first` on can add up to something from `low` to `high`.
static bool can_reach(search *s, int first, int64_t low, int64_t high) {  // NOLINT(misc-no-recursion)
  if (high < 0) return false;
  if (first == s->count) return low <= 0;
  int64_t rest = 0;
  for (int i = first + 1; i < s->count; i++) rest += s->steps[i].bytes * s->steps[i].most;
  const step now = s->steps[first];
  int64_t times = high / now.bytes < now.most ? high / now.bytes : now.most;
  for (; times >= 0 && times * now.bytes + rest >= low && s->tries++ < MOST_TRIES; times--)
    if (can_reach(s, first + 1, low - times * now.bytes, high - times * now.bytes)) return true;
  return false;
}

bool tensors_overlap(const tensor *a, const tensor *b) {
  if (tensor_is_empty(a) || tensor_is_empty(b)) return false;
  search s = {0};
  const int64_t a_bytes = element_bytes(a->dtype), b_bytes = element_bytes(b->dtype);
  for (int i = 0; i < a->dimensions; i++) add_step(&s, (step){llabs(a->strides[i]) * a_bytes, a->shape[i] - 1});
  for (int i = 0; i < b->dimensions; i++) add_step(&s, (step){llabs(b->strides[i]) * b_bytes, b->shape[i] - 1});
  const int64_t distance = tensor_span(b).end - 1 - tensor_span(a).begin;
  return can_reach(&s, 0, distance - (a_bytes - 1) - (b_bytes - 1), distance);
}

bool tensor_overlaps_itself(const tensor *t) {
  for (int i = 0; i < t->dimensions && !tensor_is_empty(t); i++) {
    int64_t inside = 0;
    for (int j = 0; j < t->dimensions; j++)
      if (j != i && llabs(t->strides[j]) <= llabs(t->strides[i])) inside += (t->shape[j] - 1) * llabs(t->strides[j]);
    if (t->shape[i] > 1 && llabs(t->strides[i]) <= inside) return true;
  }
  return false;
}
