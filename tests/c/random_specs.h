// Seeded problems of every kind: any size, layout, alignment and option.
#pragma once

#include "harness/random.h"
#include "tests/c/test.h"

#define PICK(state, ...) ((int64_t[]){__VA_ARGS__})[random_between(state, 0, COUNT(((int64_t[]){__VA_ARGS__})) - 1)]

problem_spec random_spec(uint64_t *state, operation op);

static inline bool one_in(uint64_t *state, uint64_t count) { return random_bits(state) % count == 0; }
