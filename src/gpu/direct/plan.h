// When the direct kernel is chosen, and its launch.
#pragma once

#include "core/backend.h"

// Whether it beats the kernels for aligned operands.
bool ffn_direct_is_best(const ffn_product *p);

// Whether it beats the general kernel.
bool ffn_direct_is_better(const ffn_product *p);

ffn_status ffn_run_direct(const ffn_context *context, const char *name, const ffn_product *product);
