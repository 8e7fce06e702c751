// The shallow kernel, as the host sees it. It takes an ffn_product and an ffn_shallow_plan.
#pragma once

#include "gpu/device/layouts.h"

enum {
  FFN_SHALLOW_HALF = 64,  // weight rows in each half of a tile
  FFN_SHALLOW_TOKENS = 128,
  FFN_SHALLOW_THREADS = 256,
  FFN_SHALLOW_DEPTH = 32,  // inputs that are staged at once

  // In bytes. The padding puts eight rows in different banks.
  FFN_SHALLOW_PITCH = FFN_OPERAND_BYTES * FFN_SHALLOW_DEPTH + FFN_CHUNK_BYTES,
  FFN_SHALLOW_SUMS_PITCH = (FFN_SHALLOW_HALF + 8) * sizeof(float),
  FFN_SHALLOW_SHARED_BYTES = FFN_SHALLOW_TOKENS * FFN_SHALLOW_SUMS_PITCH,  // which is more than a stage
};

typedef struct {
  uint32_t tiles;     // across the outputs
  bool stores_pairs;  // every even column of the output starts an aligned pair
} ffn_shallow_plan;

FFN_EXTERN_C const void *ffn_shallow_kernel(ffn_dtype dtype);
