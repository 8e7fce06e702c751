// With k split, each block of the wgmma kernel leaves its sums in its own, now idle, ring, a row for each token. Then
// it adds up a share of the tile from all the blocks, in order of split.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/wgmma/loads.cuh"

// Where the sums go, once every warpgroup has finished with the ring.
DEVICE float *claim_ring_for_sums(const wgmma_memory &memory) {
  sync_some_threads(memory.plan.warpgroups * WARPGROUP);
  return (float *)memory.base;
}

// Called by all the `threads` after the producers'. `tiles` has not been started.
//
// Every sum that is loaded goes into a store. So the loads have ended on return, and the barrier that lets the other
// blocks leave needs no fence.
DEVICE void add_splits(const ffn_product &p, const wgmma_memory &memory, wgmma_schedule<false> tiles, uint32_t width,
                       int threads) {
  sync_cluster();
  tiles.next();
  const uint32_t fours = width / 2 / 4, splits = memory.plan.splits, items = tiles.tokens.count * fours;
  ROLLED
  for (uint32_t item = items * tiles.split / splits + threadIdx.x - WARPGROUP;
       item < items * (tiles.split + 1) / splits; item += threads) {
    const int token = item / fours, column = item % fours * 4;
    const uint32_t address = memory.x(0) + (token * ffn_wgmma_sums_pitch(width) + column) * sizeof(float);
    const int64_t room = p.n - tiles.column - column;
    const auto wanted = [&](int i) { return i / 2 < splits && room > (i % 2 && !p.paired ? width / 2 : 0); };
    four parts[FFN_WGMMA_MAX_SPLITS][2], total[2] = {};
    UNROLL
    for (int i = 0; i < 2 * FFN_WGMMA_MAX_SPLITS; i++)
      if (wanted(i))
        parts[i / 2][i % 2] =
            load_four_from_block(address + i % 2 * fours * sizeof(four), tiles.member + i / 2 * tiles.pair);
    UNROLL
    for (int i = 0; i < 2 * FFN_WGMMA_MAX_SPLITS; i++) {
      UNROLL
      for (int j = 0; j < 4; j++)
        if (wanted(i)) total[i % 2].at[j] += parts[i / 2][i % 2].at[j];
    }
    finish_halves(p, tiles.tokens, token, tiles.column + column, width / 2, total[0], total[1]);
  }
}
