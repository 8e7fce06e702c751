// Any product: in parts along k where that pays, and else as product.h runs it.
#pragma once

#include "core/product.h"

int64_t ffn_cpu_split_workspace(const ffn_context *context, const ffn_product *product);
ffn_status ffn_cpu_split_product(const ffn_context *context, const ffn_product *product, void *workspace);
