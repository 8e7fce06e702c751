// The direct kernel, as the host sees it. It takes an ffn_product and an ffn_direct_plan.
#pragma once

#include "gpu/device/layouts.h"

enum {
  FFN_DIRECT_TILE = 16,  // tokens, and outputs
  FFN_DIRECT_TURN = 32,  // inputs that a warp takes at once
  FFN_DIRECT_MOST_WARPS = 16,
  FFN_DIRECT_MOST_SPLITS = 8,
  FFN_DIRECT_WARP_BYTES = FFN_DIRECT_TILE * FFN_DIRECT_TILE * 8,  // of sums for gate and up
};

typedef struct {
  int warps, splits;  // that share a tile's turns: in a block, and blocks in a cluster
  int turns;
  int first_wide_turn, wide_turns;  // those in which whole chunks around every lane's inputs lie within their rows
  uint32_t token_tiles;
  bool prefetches;
} ffn_direct_plan;

// `dtype` is that of both operands if it has 16 bits, and else float32.
FFN_EXTERN_C const void *ffn_direct_kernel(ffn_dtype dtype);
