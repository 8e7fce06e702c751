// The parts of problem_check that have files of their own. Each returns NULL, or what is wrong.
#pragma once

#include "harness/problem.h"

const char *check_route(const problem *p);
const char *check_hadamard(const problem *p, double budget);

// Downloads an output, and checks that all of it and nothing around it was written.
const char *check_coverage(const problem *p, role which);

const char *complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
const char *check_element(const problem *p, int64_t row, int64_t column, interval expected);
double value_at(const problem *p, role which, int64_t row, int64_t column);
