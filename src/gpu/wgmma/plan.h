// The launches of the wgmma kernel. For 16-bit weights it accepts whatever passes ffn_can_load_tiles.
#pragma once

#include "core/backend.h"

bool ffn_wgmma_is_best(const ffn_product *p);  // since it splits k further than the ring can
ffn_status ffn_run_wgmma(const ffn_context *context, const char *name, const ffn_product *product, void *workspace);

bool ffn_decoding_accepts(const ffn_product *p);
int64_t ffn_decoding_workspace_bytes(const ffn_context *context, const ffn_product *product);
ffn_status ffn_run_decoding(const ffn_context *context, const char *name, const ffn_product *product, void *workspace);

// The wgmma kernel, after a copy of its weights. It accepts only products that it has a workspace for.
int64_t ffn_copying_workspace_bytes(const ffn_product *product);
bool ffn_copying_pays(const ffn_product *product);  // wherever x lies
bool ffn_copying_accepts(const ffn_product *product);
ffn_status ffn_run_copying(const ffn_context *context, const char *name, const ffn_product *product, void *workspace);
