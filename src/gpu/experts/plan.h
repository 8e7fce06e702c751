// The launches of the kernels around an expert layer's products.
#pragma once

#include "core/backend.h"

ffn_status ffn_run_sort(const ffn_context *context, const char *name, const ffn_sorting *job);
ffn_status ffn_run_mix(const ffn_context *context, const char *name, const ffn_mixing *job);
ffn_status ffn_run_route(const ffn_context *context, const char *name, const ffn_routing *job);
