// The ring kernel, as the host sees it. It takes an ffn_product and an ffn_ring_plan.
#pragma once

#include "gpu/device/held_plan.h"
#include "gpu/device/next_weights.h"
#include "gpu/device/tile_list.h"

enum {
  FFN_RING_MAX_TOKENS = 16,
  FFN_RING_HALF = 16,      // the most weight rows in each half of a tile
  FFN_RING_CONSUMERS = 8,  // warps
  FFN_RING_LOADERS = 4,    // warps that load the weights; as many again load x
  FFN_RING_THREADS = 32 * (FFN_RING_CONSUMERS + 2 * FFN_RING_LOADERS),
  FFN_RING_MAX_STAGES = 16,
  FFN_RING_BARRIER_BYTES = 16 * FFN_RING_MAX_STAGES,
  FFN_RING_PARTIAL_PITCH = 2 * FFN_RING_HALF + 4,  // floats for one token of one warp
};

typedef struct {
  int tokens;                    // the most in a tile
  int tiles;                     // across the outputs
  int narrow_width, wide_tiles;  // the first wide_tiles have one output column more than the rest
  int segment;                   // inputs in a stage, a multiple of 64
  int stages;

  // In bytes. A stage holds rows of weights and then rows of x; the ring follows the barriers, the partial sums, and
  // any ffn_listed_groups or held x.
  int weight_bytes, x_bytes;  // of an element
  int pitch, x_pitch, x_offset, stage_bytes, groups_offset, ring_offset;
  ffn_held_x held;
  int prefetch_bytes;  // along the rows, beyond what the ring takes, into the L2 cache
  bool evicts_weights_first, is_plain;
  ffn_next_rows next;
} ffn_ring_plan;

// `dtype` is that of both operands if it has 16 bits, and else float32.
FFN_EXTERN_C const void *ffn_ring_kernel_sm80(ffn_dtype dtype, int tokens, bool grouped);
FFN_EXTERN_C const void *ffn_ring_kernel_sm90(ffn_dtype dtype, int tokens, bool grouped);
