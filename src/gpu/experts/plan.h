// The launches of the kernels around an expert layer's products.
#pragma once

#include "core/backend.h"

ffn_status ffn_run_sort(const ffn_context *context, const char *name, const ffn_sorting *job);
ffn_status ffn_run_mix(const ffn_context *context, const char *name, const ffn_mixing *job);
ffn_status ffn_run_route(const ffn_context *context, const char *name, const ffn_routing *job);

bool ffn_routes_by_warps(const ffn_context *context, const ffn_routing *job);
ffn_status ffn_run_route_by_warps(const ffn_context *context, const char *name, const ffn_routing *job);
