// What the mma kernel accepts, and its launch.
#pragma once

#include "core/backend.h"

bool ffn_mma_accepts(const ffn_product *p);
ffn_status ffn_run_mma(const ffn_context *context, const char *name, const ffn_product *product);
