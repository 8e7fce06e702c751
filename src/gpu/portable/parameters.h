// The portable kernels, as the host sees them.
#pragma once

#include "core/decoding.h"
#include "core/gating.h"
#include "core/product.h"
#include "core/tidying.h"

enum {
  FFN_PORTABLE_THREADS = 256,
  FFN_GATING_THREADS = 128,
  FFN_RAGGED_GATING_ELEMENTS = 8,
  FFN_DOT_ROWS = 16,        // weight rows of a block, gate and up together
  FFN_PORTABLE_TILE = 128,  // tokens and weight rows of a block
};

// Takes an ffn_gating. If `aligned`, a thread has 16 bytes of the output, else FFN_RAGGED_GATING_ELEMENTS.
FFN_EXTERN_C const void *ffn_act_and_mul_kernel(ffn_dtype dtype, bool aligned, bool interleaved);

// These take an ffn_product. `dtype` is its ffn_common_dtype, which for the second may be 0.
// A block of the first has 1, 4 or 8 tokens.
FFN_EXTERN_C const void *ffn_portable_dot_kernel(ffn_dtype dtype, int tokens, bool grouped);
FFN_EXTERN_C const void *ffn_portable_tile_kernel(ffn_dtype dtype, bool grouped);

FFN_EXTERN_C const void *ffn_normalize_kernel(
    ffn_dtype chunk_dtype);                            // takes an ffn_normalizing, in any number of blocks
FFN_EXTERN_C const void *ffn_dequantize_kernel(void);  // takes an ffn_decoding, in any number of blocks

FFN_EXTERN_C const void *ffn_align_kernel(ffn_dtype dtype);  // takes an ffn_tidying, with a thread for each chunk

// A block copies `span` columns of one row. If `staged`, that is the whole row, which passes through shared memory.
typedef struct {
  int64_t span;
  uint32_t spans;
  bool staged;
} ffn_tidy_plan;

FFN_EXTERN_C const void *ffn_tidy_kernel(ffn_dtype dtype);  // takes an ffn_tidying and an ffn_tidy_plan
