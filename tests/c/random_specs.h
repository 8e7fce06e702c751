// Seeded problems of every kind: any size, layout, alignment and option.
#pragma once

#include "harness/random.h"
#include "tests/c/test.h"

problem_spec random_spec(uint64_t *state, operation op);
