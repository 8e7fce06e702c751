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
  FFN_RING_INBOX_BARRIER_BYTES = 16,
};

typedef struct {
  bool is_halved;                // see halves.cuh; only on Hopper, with one dense weight of 16 bits and no norm
  int tokens;                    // the most in a tile
  int tiles;                     // across the outputs
  int narrow_width, wide_tiles;  // the first wide_tiles have one output column more than the rest
  int inputs;                    // the most that a block takes of k
  int segment;                   // inputs in a stage, a multiple of 64
  int stages;
  int refills;                        // of stages, in any one block; ignored with groups
  int token_partials, warp_partials;  // pairs of sums for one token of one warp, and for all its tokens

  // In bytes. A stage holds rows of weights and then rows of x, unless all of x has a place of its own. The ring
  // follows the barriers, the partial sums, and any ffn_listed_groups, inbox or whole x.
  int weight_bytes, x_bytes;  // of an element
  int pitch, x_pitch, x_offset, stage_bytes, groups_offset, inbox_offset, ring_offset;
  int whole_x_offset;  // or 0
  ffn_held_x held;
  int prefetch_bytes;  // along the rows, beyond what the ring takes, into the L2 cache
  bool evicts_weights_first, is_plain;
  bool delays_next_kernel;  // until the earlier ones have ended, although the weights are constant
  ffn_next_rows next;
} ffn_ring_plan;

// `dtype` is that of both operands if it has 16 bits, and else float32.
FFN_EXTERN_C const void *ffn_ring_kernel_sm80(ffn_dtype dtype, int tokens, bool grouped);
FFN_EXTERN_C const void *ffn_ring_kernel_sm90(ffn_dtype dtype, int tokens, bool grouped);
