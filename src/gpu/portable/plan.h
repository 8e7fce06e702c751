// The launches of the kernels that take anything, on any GPU.
#pragma once

#include "core/backend.h"

ffn_status ffn_run_portable_dot(const ffn_context *context, const char *name, const ffn_product *product);
ffn_status ffn_run_portable_tile(const ffn_context *context, const char *name, const ffn_product *product);
ffn_status ffn_run_act_and_mul(const ffn_context *context, const char *name, const ffn_gating *job);
ffn_status ffn_run_dequantize(const ffn_context *context, const char *name, const ffn_decoding *job);
ffn_status ffn_run_normalize(const ffn_context *context, const char *name, const void *(*kernel_for)(ffn_dtype),
                             const ffn_normalizing *job);
ffn_status ffn_run_tidy(const ffn_context *context, const char *name, const ffn_tidying *job);
