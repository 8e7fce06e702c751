// The general kernel, as the host sees it. It takes an ffn_product and an ffn_general_plan.
#pragma once

#include "gpu/device/group_table.h"
#include "gpu/device/layouts.h"

enum {
  FFN_GENERAL_WARPS = 8,
  FFN_GENERAL_THREADS = 32 * FFN_GENERAL_WARPS,
  FFN_GENERAL_STAGES = 3,
  FFN_GENERAL_STEP = 16,         // inputs that a warp takes at once
  FFN_GENERAL_WARP_ROWS = 16,    // in each half
  FFN_GENERAL_RUN_STEPS = 32,    // after which a warp sets float32 sums aside
  FFN_GENERAL_FEW_TOKENS = 16,   // of a warp, in the smaller tiles
  FFN_GENERAL_MANY_TOKENS = 64,  // and in the larger
  FFN_GENERAL_MOST_TOKENS = 2 * FFN_GENERAL_MANY_TOKENS,
  FFN_GENERAL_SUMS_PITCH = 2 * FFN_GENERAL_WARP_ROWS + 4,  // floats for one token of one warp
  FFN_GENERAL_STATIC_BYTES = 3200,
};

// One operand, and how a stage holds it. Its lines are its rows or, if it is transposed, its inputs.
typedef struct {
  const char *begin, *end;
  int64_t row_bytes, input_bytes, expert_bytes;  // strides
  int element_bytes;
  bool transposed;
  uint32_t offset, pitch;
  uint32_t chunks, lines_at_once;  // a block copies so many chunks of each of so many lines
  uint32_t target_step;
  int64_t source_step;  // from those lines to the next
} ffn_panel;

enum { FFN_X_PANEL = 2, FFN_PANELS };  // after those of the two halves

typedef struct {
  ffn_panel panels[FFN_PANELS];
  bool in_words;  // every pair of 16-bit inputs is an aligned word

  // A block's warps divide its tile in all three directions.
  int row_warps, token_warps, input_warps;
  int warp_tokens;
  int depth, stage_bytes;     // the first is the inputs in a stage
  int safe_from, safe_until;  // inputs whose chunks lie wholly within the operands

  uint32_t token_tiles, tiles;  // the second run across the outputs
  uint32_t splits;
  int64_t split_inputs;
  void *split_sums;  // [splits][m][tiles][fours of a half][2][4] floats
} ffn_general_plan;

// On a multiprocessor. Planes need the registers, and stages of more than one step.
FFN_CONSTEXPR int ffn_general_resident_blocks(bool in_planes) { return in_planes ? 1 : 2; }

FFN_INLINE int ffn_general_half_width(const ffn_general_plan *plan) { return FFN_GENERAL_WARP_ROWS * plan->row_warps; }

// `dtype` is that of both operands if it has 16 bits, and else float32.
FFN_EXTERN_C const void *ffn_general_kernel(ffn_dtype dtype);
FFN_EXTERN_C const void *ffn_add_splits_kernel(void);  // a thread has four columns of both halves, for one token
