// The launch of the wgmma kernel, which accepts whatever passes ffn_can_load_tiles.
#pragma once

#include "core/backend.h"

ffn_status ffn_run_wgmma(const ffn_context *context, const char *name, const ffn_product *product);
