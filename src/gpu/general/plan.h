// What the general kernel accepts, and its launch.
#pragma once

#include "core/backend.h"

bool ffn_general_accepts(const ffn_product *p);

// Whether it also beats the ring and mma kernels, which do not split k among blocks.
bool ffn_general_is_best(const ffn_product *p);

ffn_status ffn_run_general(const ffn_context *context, const char *name, const ffn_product *product, void *workspace);
