// The operations that work along rows, each shared among threads.
#pragma once

#include "core/backend.h"

ffn_status ffn_cpu_gating(const ffn_context *context, const ffn_gating *job);
ffn_status ffn_cpu_dequantize(const ffn_context *context, const ffn_decoding *job);
ffn_status ffn_cpu_mix(const ffn_context *context, const ffn_mixing *job);
int64_t ffn_cpu_route_workspace(const ffn_context *context, const ffn_routing *job);
ffn_status ffn_cpu_route(const ffn_context *context, const ffn_routing *job, void *workspace);
