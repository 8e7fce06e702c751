// Where each operand lies in an operation's arguments, so that one test can change those of any operation.
#pragma once

#include "tests/c/test.h"

// Each role has a matrix, a weight or neither. Everything points into the problem_arguments that were mapped.
typedef struct {
  void *args;
  ffn_matrix *matrices[ROLE_COUNT];
  const ffn_weight **weights[ROLE_COUNT];  // the fields of args that point to them
  ffn_activation *activation;              // these two are NULL without a gate
  ffn_rounding *rounding;
} argument_map;

// Fills in the problem's arguments and maps them. An optional operand that the problem lacks is left out.
argument_map map_arguments(const problem *p, problem_arguments *arguments);
