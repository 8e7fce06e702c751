// The list of GPU kernels, and the choice among them.
#pragma once

#include "core/backend.h"

ffn_status ffn_gpu_normalize(const ffn_context *context, const ffn_normalizing *job);
bool ffn_gpu_needs_tidy_x(const ffn_context *context, const ffn_product *product);
bool ffn_gpu_takes_any_x(const ffn_context *context, const ffn_product *product);
ffn_status ffn_gpu_tidy(const ffn_context *context, const ffn_tidying *job);
ffn_status ffn_gpu_narrow(const ffn_context *context, const ffn_narrowing *job);  // only if built for Hopper
bool ffn_gpu_applies_norm(const ffn_context *context, const ffn_product *product);
int64_t ffn_gpu_product_workspace(const ffn_context *context, const ffn_product *product);
ffn_status ffn_gpu_product(const ffn_context *context, const ffn_product *product, void *workspace);
ffn_status ffn_gpu_gating(const ffn_context *context, const ffn_gating *job);
ffn_status ffn_gpu_decode(const ffn_context *context, const ffn_decoding *job);
ffn_status ffn_gpu_sort(const ffn_context *context, const ffn_sorting *job);
ffn_status ffn_gpu_mix(const ffn_context *context, const ffn_mixing *job);
ffn_status ffn_gpu_route(const ffn_context *context, const ffn_routing *job, void *workspace);
ffn_status ffn_gpu_transform(const ffn_context *context, const ffn_transform *job, void *workspace);
const char *ffn_gpu_kernel_name(int index, ffn_tier *tier);
