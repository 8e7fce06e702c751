// What becomes of the sums of the kernel for quantised weights. They meet in shared memory: the two halves, any phases,
// and any splits.
#pragma once

#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/rows_output.cuh"

// The 16 weight rows of a consumer warp. Those of all the warps, laid end to end, go through the tile once for each
// phase.
struct warp_rows {
  int phase, in_tile, half, in_half;

  __device__ warp_rows(const ffn_decoding_plan &own, int warp)
      : phase((16 * warp) >> (own.half_shift + 1)),
        in_tile((16 * warp) & ((2 << own.half_shift) - 1)),
        half(in_tile >> own.half_shift),
        in_half(in_tile & ((1 << own.half_shift) - 1)) {}
};

// Writes a warp's sums of the first `count` tokens, in whole quarters, times the factors of the lane's two weight rows.
template <int COUNT>
DEVICE void publish_tokens(const float (&sums)[COUNT], float2 factors, int count, float *rows, int pitch) {
  constexpr int QUARTER = COUNT / 2;  // in tokens
  const int lane = threadIdx.x % WARP;
  uint32_t target = shared_address(rows + lane % 4 * 2 * pitch + lane / 4);
  UNROLL
  for (int quarter = 0; quarter < 4 * QUARTER; quarter += QUARTER) {
    if (quarter >= count) break;
    UNROLL
    for (int token = quarter; token < quarter + QUARTER; token += 8) {
      UNROLL
      for (int i = 0; i < 4; i++)
        in_shared<float>(target + (i % 2 * pitch + i / 2 * 8) * sizeof(float)) =
            sums[token / 2 + i] * (i / 2 ? factors.y : factors.x);
      target = computed_once(target + 8 * pitch * (int)sizeof(float));
    }
  }
}

template <int COUNT>
DEVICE void drop_a_quarter(float (&sums)[COUNT]) {
  UNROLL
  for (int i = 0; i < COUNT; i++) sums[i] = i + COUNT / 4 < COUNT ? sums[i + COUNT / 4] : 0;
}

// A block with only one tile has its rings for the sums. Otherwise they pass through the staging, a quarter or a half
// of the most tokens in each round.
//
// A value that was spilled would come back only after the weights that are under way. So each round reads the tile
// anew, and the sums that are left move up.
template <ffn_dtype DTYPE, int COUNT, class Schedule>
DEVICE void finish_decoded_tile(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own,
                                Schedule &tiles, consumers team, float (&sums)[COUNT], float2 factors) {
  constexpr int PLACES = 2 * COUNT / FFN_DECODING_MAX_TOKENS;  // long tiles have half the threads
  const ffn_wgmma_plan &plan = memory.plan;
  const int pitch = ffn_wgmma_sums_pitch(2 << own.half_shift, true), plane = own.round_tokens * pitch;
  const int count = tiles.tokens.count;
  float *const data = (float *)(own.has_one_tile ? memory.base : memory.staging());
  ROLLED
  for (int first = 0; first < count; first += own.round_tokens) {
    const int tokens = min(count - first, own.round_tokens);
    const warp_rows place(own, team.own() / WARP);
    team.sync();  // the room is free
    publish_tokens(sums, factors, tokens, data + place.phase * plane + place.in_tile, pitch);
    drop_a_quarter(sums);
    if (tokens > COUNT / 2 && first + tokens < count) drop_a_quarter(sums);

    tiles.read_tile_for_output();
    sum_rows rows = {data, pitch, {tiles.tokens.first + first, tokens, tiles.tokens.expert, tiles.tokens.order}};
    if (own.phases > 1) {
      team.sync();
      add_copies<PLACES>(rows, own.phases, team, [&](int phase) { return data + phase * plane; });
    }
    if (plan.splits > 1) {
      rows = share_of_split(rows, plan, tiles);
      add_splits<PLACES>(rows, plan, tiles, team);
    }
    team.sync();
    finish_rows<DTYPE, false>(p, plan, rows, tiles.column, 1U << (own.half_shift - 3), team);
    __syncwarp();  // or the compiler takes the next tile for divergent
  }
}
