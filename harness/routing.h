// The ids, offsets and counts of a problem with experts.
#pragma once

#include "harness/operands.h"

// Draws them from `seed`, in the host's copy.
void routing_fill(const problem *p, uint64_t seed);

// The expert that a token's choice names, or in grouped_linear the expert of a row. Negative if there is none.
int64_t routing_expert(const problem *p, int64_t token, int64_t choice);

int64_t routing_index(const problem *p, role which, int64_t row, int64_t column);
int64_t routing_experts_used(const problem *p);

// Uneven routing never names this expert, whose weights are left full of NaN.
static inline bool routing_avoids(const problem_spec *spec, int64_t expert) {
  return spec->routing == ROUTING_WILD && spec->experts > 2 && expert == 1;
}
