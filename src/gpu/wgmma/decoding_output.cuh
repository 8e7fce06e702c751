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
      : phase(16 * warp >> own.half_shift + 1),
        in_tile(16 * warp & (2 << own.half_shift) - 1),
        half(in_tile >> own.half_shift),
        in_half(in_tile & (1 << own.half_shift) - 1) {}
};

// Writes a warp's sums of `count` tokens from `first` on, in whole quarters, times the factors of the lane's two weight
// rows.
template <int COUNT>
DEVICE void publish_tokens(const float (&sums)[COUNT], float2 factors, int first, int count, float *rows, int pitch) {
  constexpr int QUARTER = COUNT / 2;  // in tokens
  const int lane = threadIdx.x % WARP;
  uint32_t target = shared_address(rows + lane % 4 * 2 * pitch + lane / 4);
  UNROLL
  for (int quarter = 0; quarter < 4 * QUARTER; quarter += QUARTER) {
    if ((uint32_t)(quarter - first) >= count) continue;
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

// A block with only one tile has its rings for the sums. Otherwise they pass through the staging, a quarter of the most
// tokens in each round.
template <ffn_dtype DTYPE, int COUNT, class Schedule>
DEVICE void finish_decoded_tile(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own,
                                const Schedule &tiles, warp_rows place, consumers team, float (&sums)[COUNT],
                                float2 factors) {
  const ffn_wgmma_plan &plan = memory.plan;
  const int pitch = ffn_wgmma_sums_pitch(2 << own.half_shift, true), plane = own.round_tokens * pitch;
  float *const data = (float *)(own.has_one_tile ? memory.base : memory.staging());
  ROLLED
  for (int round = 0; round * own.round_tokens < tiles.tokens.count; round++) {
    sum_rows rows = {data, pitch, part_of(tiles.tokens, round, own.round_tokens)};
    team.sync();  // the room is free
    publish_tokens(sums, factors, round * own.round_tokens, rows.tokens.count,
                   data + place.phase * plane + place.in_tile, pitch);
    if (own.phases > 1 || plan.splits > 1) {
      if (own.phases > 1) {
        team.sync();
        add_copies(rows, own.phases, team, [&](int phase) { return data + phase * plane; });
      }
      if (plan.splits > 1) {
        rows = share_of_split(rows, plan, tiles);
        add_splits(rows, plan, tiles, team);
      }
      change_each(sums, [](float) { return 0.0F; });  // this is the only round, so their registers are free
    }
    team.sync();
    finish_rows<DTYPE>(p, plan, rows, tiles.column, 1U << own.half_shift - 3, team);
    __syncwarp();  // or the compiler takes the next tile for divergent
  }
}
