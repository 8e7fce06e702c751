// What the shallow kernel is chosen for, and its launch.
#pragma once

#include "core/backend.h"

// Whether it beats even the kernels for aligned operands. No address counts.
bool ffn_shallow_is_best(const ffn_product *p);

// Whether it beats the general kernel.
bool ffn_shallow_is_better(const ffn_product *p);

ffn_status ffn_run_shallow(const ffn_context *context, const char *name, const ffn_product *product);
