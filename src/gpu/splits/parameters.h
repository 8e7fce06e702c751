// Splits of k whose sums meet in the workspace, for products with too few tiles to fill the GPU.
#pragma once

#include "gpu/device/layouts.h"

enum { FFN_ADDING_THREADS = 128 };

typedef struct {
  float *sums;  // [split][token][tile][half][half_width]
  uint32_t count, tiles, half_width;
} ffn_stored_splits;

// Of one split, with so many tiles across the outputs, each of `width` weight rows.
FFN_INLINE int64_t ffn_split_bytes(const ffn_product *p, int64_t tiles, int width) {
  return p->m * tiles * width * (int64_t)sizeof(float);
}

// It takes an ffn_product, an ffn_stored_splits, and the binary logarithm of the threads that share four outputs.
FFN_EXTERN_C const void *ffn_add_splits_kernel(void);
