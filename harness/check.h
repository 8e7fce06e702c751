// The parts of problem_check that have files of their own. Each returns NULL, or what is wrong.
#pragma once

#include "harness/problem.h"

const char *check_products(const problem *p, double budget);
const char *check_route(const problem *p);
const char *check_hadamard(const problem *p, double budget);

#define SCORE_TOLERANCE 4e-6  // relative

// A block's choices for one token, best first. False if the logits leave room for others, or for another order.
bool choose_experts(const problem *p, const interval *logits, int64_t *ids, interval *weights);

// Downloads an output, and checks that all of it and nothing around it was written.
const char *check_coverage(const problem *p, role which);

const char *complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
const char *check_element(const problem *p, int64_t row, int64_t column, interval expected);
double value_at(const problem *p, role which, int64_t row, int64_t column);
