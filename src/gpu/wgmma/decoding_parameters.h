// The wgmma kernel for quantised weights, as the host sees it.
#pragma once

#include "gpu/decoding/staging.h"
#include "gpu/wgmma/parameters.h"

enum {
  FFN_DECODING_MAX_TOKENS = 128,
  FFN_DECODING_TOKEN_STEP = 64,
  FFN_LONG_TILE_TOKENS = 2 * FFN_DECODING_MAX_TOKENS,
  FFN_MOST_LISTED_TILES = 63,  // of a block
  FFN_TILE_LIST_BYTES = ((FFN_MOST_LISTED_TILES + 1) * 4 + 2 * FFN_DECODING_MAX_TOKENS) * sizeof(int),
  FFN_FLAGS_OF_A_BLOCK = 8,  // one for each consumer warp of a long tile
};

FFN_CONSTEXPR int ffn_decoding_warpgroups(bool is_long) { return is_long ? 2 : 4; }

// The last units of work, if they are cut along k into an equal share for each block. See shares.cuh.
typedef struct {
  uint32_t units;
  uint32_t segments;  // of each
  uint64_t *flags;
  float *sums;  // a tile's for each block
} ffn_shares;

typedef struct {
  ffn_staging staging;
  int stages, stage_bytes;  // of the weights
  uint32_t segment;         // columns in one of those stages
  int half_shift;           // a half of a tile has 2^half_shift rows
  int phases;               // which divide the stages of x
  int x_stage_chunks;
  int round_tokens;   // whose sums are in shared memory together
  bool has_one_tile;  // see ffn_has_one_tile
  bool ends_quickly;  // that tile is plain: see plain_output.cuh and long_output.cuh
  ffn_shares shares;
} ffn_decoding_plan;

// These take an ffn_product, an ffn_wgmma_plan and an ffn_decoding_plan.
FFN_EXTERN_C const void *ffn_decoding_kernel_float16(bool is_long);
FFN_EXTERN_C const void *ffn_decoding_kernel_bfloat16(bool is_long);
