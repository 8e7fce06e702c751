// The packed kernel, as the host sees it. It takes an ffn_product and an ffn_packed_plan.
#pragma once

#include "gpu/decoding/staging.h"
#include "gpu/device/held_plan.h"
#include "gpu/device/next_weights.h"
#include "gpu/device/tile_list.h"

enum {
  FFN_PACKED_CONSUMERS = 8,  // warps, which keep the arithmetic units as busy as 16 do
  FFN_PACKED_PRODUCERS = 4,
  FFN_PACKED_THREADS = 32 * (FFN_PACKED_CONSUMERS + FFN_PACKED_PRODUCERS),
  FFN_PACKED_TEAM_ROWS = 16,  // weight rows in each half
  FFN_PACKED_WIDTH_STEP = 4,  // that a half's width is a multiple of
  FFN_PACKED_MAX_STAGES = 16,
  FFN_PACKED_UNREAD_BYTES = 32 * FFN_PACKED_CONSUMERS * FFN_CHUNK_BYTES,  // see prefetch_head
  FFN_PACKED_BARRIER_BYTES = 16 * FFN_PACKED_MAX_STAGES,
  FFN_PACKED_PARTIAL_PITCH = FFN_PACKED_CONSUMERS * 2 * FFN_PACKED_TEAM_ROWS + 4,  // floats for one token

  // The most that each of the two main loops has in a tile.
  FFN_FEW_TOKENS = 16,
  FFN_ANY_TOKENS = 64,
};

typedef struct {
  ffn_staging staging;
  int tokens, half_width;       // of a tile, at most
  int token_tiles, tiles;       // the second run across the outputs
  int teams_shift, team_shift;  // there are 2^teams_shift teams of 2^team_shift warps
  int segment;                  // columns in a stage
  int stages;
  int early_stages;  // whose codes are asked for before the first x has arrived
  int most_singly;   // outputs of an octet for one thread; see output.cuh
  bool evicts_weights_first, is_plain;
  bool starts_quickly;  // only with few tokens, no groups and the copy engine; see produce.cuh
  ffn_next_rows next;

  // In bytes. A stage holds weights and then rows of x; the ring follows the barriers, the partial sums, and any
  // ffn_listed_groups, held x or unread chunks.
  int x_pitch, x_offset, stage_bytes, groups_offset, unread_offset, ring_offset;
  ffn_held_x held;
} ffn_packed_plan;

FFN_EXTERN_C const void *ffn_few_tokens_kernel_float16(int tokens);
FFN_EXTERN_C const void *ffn_few_tokens_kernel_bfloat16(int tokens);
FFN_EXTERN_C const void *ffn_any_tokens_kernel_float16(void);
FFN_EXTERN_C const void *ffn_any_tokens_kernel_bfloat16(void);
