// The wgmma kernel for quantised weights, as the host sees it.
#pragma once

#include "gpu/decoding/staging.h"
#include "gpu/wgmma/parameters.h"

enum { FFN_DECODING_MAX_TOKENS = 128, FFN_DECODING_TOKEN_STEP = 64 };
enum { FFN_LONG_TILE_TOKENS = 2 * FFN_DECODING_MAX_TOKENS, FFN_LONG_TILE_WIDTH = 2 * FFN_WGMMA_ROWS };

typedef struct {
  ffn_staging staging;
  int stages, stage_bytes;
} ffn_weights_ring;

// These take an ffn_product, an ffn_wgmma_plan and an ffn_weights_ring.
FFN_EXTERN_C const void *ffn_decoding_kernel_float16(bool is_long);
FFN_EXTERN_C const void *ffn_decoding_kernel_bfloat16(bool is_long);
