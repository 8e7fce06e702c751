// The portable kernels, as the host sees them.
#pragma once

#include "core/experts.h"
#include "core/gating.h"
#include "core/product.h"

enum {
  FFN_PORTABLE_THREADS = 256,
  FFN_GATING_THREADS = 128,
  FFN_SORT_THREADS = 1024,
  FFN_MIX_THREADS = 128,
  FFN_ROUTE_THREADS = 64,
  FFN_ROUTE_STATIC_BYTES = 2048,
  FFN_DOT_ROWS = 16,        // weight rows of a block, gate and up together
  FFN_PORTABLE_TILE = 128,  // tokens and weight rows of a block
};

// Takes an ffn_gating. If `aligned`, a thread has 16 bytes of the output, else one element.
FFN_EXTERN_C const void *ffn_act_and_mul_kernel(ffn_dtype dtype, bool aligned, bool interleaved);

// These take an ffn_product.
FFN_EXTERN_C const void *ffn_portable_dot_kernel(ffn_dtype dtype, int tokens,
                                                 bool grouped);  // 1, 4 or 8 tokens a block
FFN_EXTERN_C const void *ffn_portable_tile_kernel(ffn_dtype dtype, bool grouped);

FFN_EXTERN_C const void *ffn_tidy_kernel(void);            // takes an ffn_operand, its rows and columns, and the target
FFN_EXTERN_C const void *ffn_sort_kernel(void);            // takes an ffn_sorting
FFN_EXTERN_C const void *ffn_mix_kernel(ffn_dtype dtype);  // takes an ffn_mixing; a thread has 16 bytes of the output
// Takes an ffn_routing, and in shared memory two floats for each expert and one for each group.
FFN_EXTERN_C const void *ffn_route_kernel(void);
