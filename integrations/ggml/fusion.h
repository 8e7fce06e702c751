// Finds gate, up and GLU in a graph: two products of one x, or one with a merged weight, perhaps through views.
#pragma once

#include "calls.h"

// How many nodes from `first` on the call takes the place of, or 0.
int fuse_gate(const struct ggml_cgraph *graph, int first, kernel_call *call);
