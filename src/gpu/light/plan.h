// The launch of the light kernel.
#pragma once

#include "core/backend.h"

bool ffn_light_is_best(const ffn_product *product);
ffn_status ffn_run_light(const ffn_context *context, const char *name, const ffn_product *product);
