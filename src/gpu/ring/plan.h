// What the ring kernel accepts, and its launch.
#pragma once

#include "core/backend.h"

bool ffn_ring_accepts(const ffn_product *p);
bool ffn_ring_beats_wgmma(const ffn_product *product);  // and accepts it
ffn_status ffn_run_ring(const ffn_context *context, const char *name, const ffn_product *product);
