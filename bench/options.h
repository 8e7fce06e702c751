// ffnkit-bench's command line.
#pragma once

#include "harness/problem.h"

enum { MAX_LIST = 64, ANY_DEVICE = -1 };

typedef struct {
  int count;
  int64_t values[MAX_LIST];
} number_list;

typedef struct {
  problem_spec spec;  // all but m
  char shape_name[48];
  number_list tokens, threads;
  ffn_device device;  // or ANY_DEVICE
  ffn_tier tier;
  double seconds;
  bool json, batch_invariant, quantize_x;
} options;

// Ends the program after --help or a mistake.
options parse_options(int argc, char **argv);
