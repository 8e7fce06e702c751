// The mma kernel, as the host sees it.
#pragma once

#include "gpu/device/layouts.h"

enum { FFN_MMA_THREADS = 128, FFN_MMA_STAGES = 3 };

// Takes an ffn_product and an ffn_tile_layout. Tiles are square, 64 or 128 a side.
FFN_EXTERN_C const void *ffn_mma_kernel(ffn_dtype dtype, int side, ffn_tile_layout layout, bool grouped);
