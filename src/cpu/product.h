#pragma once

#include "core/product.h"

int64_t ffn_cpu_product_workspace(const ffn_context *context, const ffn_product *product);
ffn_status ffn_cpu_product(const ffn_context *context, const ffn_product *product, void *workspace);
