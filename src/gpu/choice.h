// The list of GPU kernels, and the choice among them.
#pragma once

#include "core/gating.h"
#include "core/product.h"

ffn_status ffn_gpu_product(const ffn_context *context, const ffn_product *product, void *workspace);
ffn_status ffn_gpu_gating(const ffn_context *context, const ffn_gating *gating);
const char *ffn_gpu_kernel_name(int index, ffn_tier *tier);
