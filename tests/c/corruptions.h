// Seeded ways to spoil a valid call. Each knows, from the header's rules alone, what the library must make of it.
// Those that it must accept stay within the problem's memory.
#pragma once

#include "tests/c/argument_map.h"

// A valid call of a problem that has no empty operand, with a workspace of the size that it needs.
typedef struct {
  const problem *p;
  problem_arguments arguments;
  argument_map map;
  ffn_context context;
} call;

typedef enum {
  HARMLESS,        // the result is the same
  BAD_MEMORY,      // refused, but ffn_OP_workspace does not look at it
  BAD_DESCRIPTION  // refused by both functions
} verdict;

typedef struct {
  const char *name;
  verdict (*apply)(uint64_t *state, call *c);
} corruption;

enum { CORRUPTION_COUNT = 12 };
extern const corruption corruptions[CORRUPTION_COUNT];
