// The thin kernel, as the host sees it. It takes an ffn_product and an ffn_thin_plan.
#pragma once

#include "gpu/device/layouts.h"

enum {
  FFN_THIN_THREADS = 256,
  FFN_THIN_OWN_LINES = 4,  // of the long side, for each thread
  FFN_THIN_MOST_VECTORS = 4,
  FFN_THIN_MOST_SPLITS = 8,
};

// The rows of x, or those of the weights. In a paired product, gate's and up's alternate.
typedef struct {
  const char *data[2];
  int64_t line_bytes;  // this and the next are strides
  int input_bytes, outputs;
  bool is_paired;
} ffn_thin_side;

typedef struct {
  ffn_thin_side lines, vectors;  // the long side and the short one
  int k;
  bool x_is_long;
  bool prefetches;              // the first weights, while the previous kernel ends
  int line_shift, input_shift;  // a block has 2^line_shift threads side by side, and 2^input_shift along k
  bool lines_first;             // neighbouring threads have neighbouring lines, and else inputs
  int splits;                   // blocks of a cluster, which take turns along k too
} ffn_thin_plan;

// `vectors` is 1, 2 or 4.
FFN_CONSTEXPR int ffn_thin_resident_blocks(int vectors) { return vectors < 4 ? 4 : 2; }  // on a multiprocessor
FFN_EXTERN_C const void *ffn_thin_kernel(ffn_dtype dtype, int vectors);
