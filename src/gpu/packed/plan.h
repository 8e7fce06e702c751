// What the packed kernel's two main loops accept, and their launches.
#pragma once

#include "core/backend.h"

bool ffn_few_tokens_accepts(const ffn_product *p);
ffn_status ffn_run_few_tokens(const ffn_context *context, const char *name, const ffn_product *product);

bool ffn_any_tokens_accepts(const ffn_product *p);
ffn_status ffn_run_any_tokens(const ffn_context *context, const char *name, const ffn_product *product);
