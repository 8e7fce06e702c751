// The general kernel, as the host sees it. It takes an ffn_product and an ffn_general_plan.
#pragma once

#include "gpu/device/layouts.h"
#include "gpu/device/tile_list.h"

enum {
  FFN_GENERAL_PRODUCERS = 128,  // threads
  FFN_GENERAL_WARPS = 8,        // of consumers
  FFN_GENERAL_THREADS = FFN_GENERAL_PRODUCERS + 32 * FFN_GENERAL_WARPS,
  FFN_GENERAL_MAX_STAGES = 8,
  FFN_GENERAL_STEP = 16,         // inputs that a warp takes at once
  FFN_GENERAL_WARP_ROWS = 16,    // in each half
  FFN_GENERAL_RUN_STEPS = 32,    // after which a warp sets float32 sums aside
  FFN_GENERAL_FEW_TOKENS = 16,   // of a warp, in the smaller tiles
  FFN_GENERAL_MANY_TOKENS = 64,  // and in the larger
  FFN_GENERAL_MOST_TOKENS = 2 * FFN_GENERAL_MANY_TOKENS,
  FFN_GENERAL_PADDING = 4,  // floats after each token's parked sums
  FFN_GENERAL_PARKED_FLOATS =
      FFN_GENERAL_WARPS * FFN_GENERAL_FEW_TOKENS * (2 * FFN_GENERAL_WARP_ROWS + FFN_GENERAL_PADDING),

  // Shared memory, in bytes. It begins with the consumers' own, and ends with the ring.
  FFN_GENERAL_CONSUMER_BYTES = 2 * FFN_GENERAL_PARKED_FLOATS * sizeof(float),
  FFN_GENERAL_GROUPS_OFFSET = FFN_GENERAL_CONSUMER_BYTES + 16 * FFN_GENERAL_MAX_STAGES,
  FFN_GENERAL_RING_OFFSET = (FFN_GENERAL_GROUPS_OFFSET + sizeof(ffn_listed_groups) + 127) / 128 * 128,
};

// One operand, and how a stage holds it. Its lines are its rows or, if it is transposed, its inputs.
typedef struct {
  const char *begin, *end;
  int64_t row_bytes, input_bytes, line_bytes, expert_bytes;  // strides
  int element_bytes;
  bool transposed;
  uint32_t offset, pitch;
  uint32_t chunks, lines_at_once;  // the producers copy so many chunks of each of so many lines
  uint32_t by_chunks;              // 2^16 over the first, rounded up
  uint32_t target_step;
  int64_t source_step;  // from those lines to the next
} ffn_panel;

enum { FFN_X_PANEL = 2, FFN_PANELS };  // after those of the two halves

typedef struct {
  ffn_panel panels[FFN_PANELS];
  bool in_words;     // every pair of 16-bit inputs is an aligned word
  bool pairs_apart;  // which permutes k, so that lanes read float32 rows from different banks
  bool in_warpgroups;

  // A block's consumers divide its tile in all three directions. Each count is a power of two.
  int row_warps, token_warps, input_warps;
  int warp_tokens;
  int stages, depth, stage_bytes;  // the second is the inputs in a stage
  int safe_from, safe_until;       // inputs whose chunks lie wholly within the operands

  uint32_t token_tiles, tiles;  // the second run across the outputs
  uint32_t splits;
  int split_inputs;
  float *split_sums;  // as in ffn_stored_splits
} ffn_general_plan;

// The inputs that a warpgroup takes of each stage.
FFN_CONSTEXPR int ffn_general_round(bool in_planes) { return in_planes ? 32 : 64; }

FFN_INLINE int ffn_general_half_width(const ffn_general_plan *plan) { return FFN_GENERAL_WARP_ROWS * plan->row_warps; }

// `dtype` is that of both operands if it has 16 bits, and else float32.
FFN_EXTERN_C const void *ffn_general_kernel_sm80(ffn_dtype dtype);
FFN_EXTERN_C const void *ffn_general_kernel_sm90(ffn_dtype dtype);  // for a plan in_warpgroups
