// The wgmma kernel, as the host sees it.
#pragma once

#include <cuda.h>

#include "gpu/device/next_weights.h"
#include "gpu/splits/parameters.h"

enum {
  FFN_WGMMA_ROWS = 64,  // the instruction's fixed side
  FFN_WGMMA_MAX_TOKENS = 192,
  FFN_WGMMA_MAX_GROUP_TOKENS = 160,  // which leaves room for four stages, and registers for gathering
  FFN_WGMMA_WIDTH_STEP = 32,
  FFN_WGMMA_MAX_WIDTH = 256,
  FFN_WGMMA_MAX_STAGES = 16,
  FFN_WGMMA_MAX_WEIGHT_STAGES = 4,  // of quantised weights
  FFN_WGMMA_MAX_SPLITS = 8,
  FFN_WGMMA_BARRIER_BYTES = 16 * (FFN_WGMMA_MAX_STAGES + FFN_WGMMA_MAX_WEIGHT_STAGES),
  FFN_WGMMA_WIDE_STAGING = 4096,  // bytes through which a consumer warp's results leave
  FFN_WGMMA_TALL_STAGING = 2048,
};

// `last` has smaller boxes, for the rows that are left after the whole tiles. A transposed operand does not use it.
typedef struct {
  CUtensorMap whole, last;
} ffn_operand_maps;

// Units of work, each a tile or a pair of tiles.
typedef struct {
  int tile_tokens, rows, columns, units;
} ffn_wgmma_grid;

// A cluster is `splits` pairs, or single blocks, which divide k between them. With splits it has only one unit of work.
// Stored splits are layers of the grid instead, and each has the steps that split_starts gives the first.
typedef struct {
  ffn_operand_maps x, tail_x, weight[2];
  CUtensorMap out;
  ffn_tile_layout layout;
  bool has_whole_chunks;  // the output and any residual have the type of x, and aligned rows
  bool stores_lines;      // the epilogue stays in registers; for wide tiles of whole chunks, `out` describes the output
  bool scales_or_adds;    // there is an alpha, a bias or a residual
  bool adds_only_residual;  // to sums that are not activated
  bool evicts_weights_first;
  bool rehearses;  // the first warp without tokens does; see wide.cuh
  int pair;        // 2 if blocks with neighbouring tokens take turns at loading their weights for both, else 1
  int tile_outputs;
  int warpgroups, steps, splits, stages;
  int lead;  // steps by which a warpgroup ends a tile before the next one does; fewer than the stages
  int stage_bytes, staging_bytes;
  int split_starts[FFN_WGMMA_MAX_SPLITS + 1];  // in steps
  int weights_ring_bytes;                      // quantised weights have a ring of their own
  ffn_wgmma_grid body, tail;  // the tail is the last columns, in tiles of fewer tokens; it may be empty
  int band;
  ffn_next_rows next;
  ffn_stored_splits stored;  // of wide tiles; they may be none
} ffn_wgmma_plan;

// Consumer warpgroups of a wide tile, whose sums must fit the registers. The producers have one more.
FFN_CONSTEXPR int ffn_wgmma_max_warpgroups(int width) { return width <= 192 ? 3 : 2; }
FFN_CONSTEXPR int ffn_wgmma_threads(int width) { return 128 * (ffn_wgmma_max_warpgroups(width) + 1); }

// Floats for each token of a split's sums. The padding puts a warp's stores in different banks.
FFN_CONSTEXPR int ffn_wgmma_sums_pitch(int width, bool tall) { return width + (tall ? 4 : 8); }

// The splits start on multiples of so many steps.
FFN_INLINE void ffn_divide_steps(ffn_wgmma_plan *plan, int multiple) {
  for (int i = 0; i < plan->splits; i++) plan->split_starts[i] = plan->steps * i / plan->splits / multiple * multiple;
  plan->split_starts[plan->splits] = plan->steps;
}

// Columns in one box of the output, where `outputs` columns are stored together.
FFN_INLINE int ffn_wgmma_box_width(int outputs) { return outputs % 64 == 0 ? 64 : outputs % 32 == 0 ? 32 : 16; }

// These take an ffn_product and an ffn_wgmma_plan. `width` is the weight rows of a tile.
FFN_EXTERN_C const void *ffn_wide_kernel_float16(int width);
FFN_EXTERN_C const void *ffn_wide_kernel_bfloat16(int width);
FFN_EXTERN_C const void *ffn_tall_kernel_float16(bool weight_transposed, bool grouped);
FFN_EXTERN_C const void *ffn_tall_kernel_bfloat16(bool weight_transposed, bool grouped);
