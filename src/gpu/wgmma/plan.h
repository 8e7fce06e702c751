// The launches of the wgmma kernel. For 16-bit weights it accepts whatever passes ffn_can_load_tiles.
#pragma once

#include "core/backend.h"

ffn_status ffn_run_wgmma(const ffn_context *context, const char *name, const ffn_product *product);

bool ffn_decoding_accepts(const ffn_product *p);
ffn_status ffn_run_decoding(const ffn_context *context, const char *name, const ffn_product *product);
