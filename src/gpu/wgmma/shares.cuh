// A last wave of long tiles would leave much of the chip idle. So it and the wave before are laid end to end along k,
// and each block takes an equal share. The block that has a tile's last steps finishes it. Those before leave it their
// sums in the workspace.
//
// A share is taken from its end backwards. So a block leaves its sums before it waits for anything, and waits only for
// blocks that were started before it.
#pragma once

#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/splits.cuh"

struct piece_of_unit {
  uint32_t unit;
  int first_step, end_step, earlier_blocks;
  bool exists;
};

// Piece number `index` of this block's share.
DEVICE piece_of_unit piece_of_share(const ffn_wgmma_plan &plan, const ffn_decoding_plan &own, uint32_t first_unit,
                                    uint32_t index) {
  const uint32_t segments = own.shares.segments, block = blockIdx.x;
  const auto start_of = [&](uint32_t other) { return other * own.shares.units * segments / gridDim.x; };
  const uint32_t begin = start_of(block), end = start_of(block + 1), last_unit = (end - 1) / segments;
  if (index > last_unit - begin / segments) return {};

  const uint32_t unit_start = (last_unit - index) * segments;
  const auto step_at = [&](uint32_t segment) {
    return min((segment - unit_start) * (own.segment / FFN_TILE_DEPTH), plan.steps);
  };
  int earlier = 0;
  ROLLED
  while (start_of(block - earlier) > unit_start) earlier++;
  return {first_unit + last_unit - index, (int)step_at(max(begin, unit_start)), (int)step_at(end), earlier, true};
}

// A warp's sums in one block's part of the workspace. A workspace starts with any contents, so a flag is a number that
// is not met by chance, and its reader clears it.
template <int COUNT>
class left_sums {
  static constexpr uint64_t ARE_READY = 0xffc5e3b7ff9d4a71;
  static constexpr int TOGETHER = COUNT / 2;  // as the registers allow
  uint64_t *flag;
  float4 *own;

 public:
  __device__ left_sums(const ffn_shares &shares, uint32_t block, consumers team) {
    const uint32_t warp = team.own() / WARP;
    flag = shares.flags + block * FFN_FLAGS_OF_A_BLOCK + warp;
    own = (float4 *)shares.sums + (block * team.threads + warp * WARP) * (COUNT / 4) + threadIdx.x % WARP;
  }

  __device__ __forceinline__ void leave(const float (&sums)[COUNT], int tokens) const {
    UNROLL
    for (int first = 0; first < COUNT; first += TOGETHER) {
      if (2 * first >= tokens) break;
      UNROLL
      for (int i = first; i < first + TOGETHER; i += 4)
        own[i / 4 * WARP] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    __syncwarp();
    if (threadIdx.x % WARP == 0) store_in_order(flag, ARE_READY);
  }

  __device__ __forceinline__ void add_to(float (&sums)[COUNT], int tokens) const {
    while (__any_sync(~0U, load_in_order(flag) != ARE_READY)) continue;
    if (threadIdx.x % WARP == 0) *flag = 0;
    UNROLL
    for (int first = 0; first < COUNT; first += TOGETHER) {
      if (2 * first >= tokens) break;
      UNROLL
      for (int i = first; i < first + TOGETHER; i += 4) {
        const float4 more = __ldcg(own + i / 4 * WARP);
        UNROLL
        for (int j = 0; j < 4; j++) sums[i + j] += (&more.x)[j];
      }
    }
  }
};
