// The portable kernels, as the host sees them. Each takes an ffn_product.
#pragma once

#include "core/product.h"

enum {
  FFN_PORTABLE_THREADS = 256,
  FFN_DOT_ROWS = 16,        // weight rows of a block, gate and up together
  FFN_PORTABLE_TILE = 128,  // tokens and weight rows of a block
};

FFN_EXTERN_C const void *ffn_portable_dot_kernel(ffn_dtype dtype, int tokens);  // 1, 4 or 8 tokens a block
FFN_EXTERN_C const void *ffn_portable_tile_kernel(ffn_dtype dtype);
