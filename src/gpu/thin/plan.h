// The launch of the thin kernel.
#pragma once

#include "core/backend.h"

bool ffn_thin_is_best(const ffn_product *product);
ffn_status ffn_run_thin(const ffn_context *context, const char *name, const ffn_product *product);
