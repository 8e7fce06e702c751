// Times a problem with weights that no cache holds.
#pragma once

#include "harness/problem.h"

// Copies of a problem that differ only in where their weights lie, and in their routing.
typedef struct {
  int count, weight_sets;
  problem *copies;
} rotation;

rotation rotation_new(const problem *p);
void rotation_free(rotation *r);

// The median time of one call: on a GPU from replays of a graph of calls, on a CPU from about `seconds` of them.
double rotation_microseconds(const rotation *r, const ffn_context *context, double seconds);

// The weights that a call uses, on average and with their scales; for an operation without any, its input and output.
double streamed_bytes(const rotation *r);
double operation_count(const problem_spec *spec);
double seconds_now(void);
