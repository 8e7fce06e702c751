// The launches that multiply FP8 weights by an x that was rounded to E4M3.
#pragma once

#include "core/backend.h"

// As may_narrow_x and narrows_x in ffn_backend.
bool ffn_fp8_may_accept(const ffn_context *context, const ffn_product *product);
bool ffn_fp8_accepts(const ffn_product *product);

static inline bool ffn_has_narrow_x(const ffn_product *product) { return product->narrow_x.codes; }

ffn_status ffn_run_narrow(const ffn_context *context, const char *name, const ffn_narrowing *job);
ffn_status ffn_run_narrow_norm(const ffn_context *context, const char *name, const ffn_normalizing *job);
ffn_status ffn_run_fp8(const ffn_context *context, const char *name, const ffn_product *product);
