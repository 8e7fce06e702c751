// The end of a long tile whose output has whole chunks. The sums stay in the tensor cores' layout, and leave as a tall
// tile's do.
#pragma once

#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/tall_output.cuh"

// The two warpgroups have a half each, in the same layout. Afterwards the first has both halves of the first tokens,
// and the second those of the last. In each round a thread writes where it has just read, so it need not wait for the
// other.
template <int COUNT>
DEVICE void trade_halves(float (&sums)[COUNT], float *staging, consumers team) {
  constexpr int ROUND = COUNT / 4;
  const auto trade = [&](float *given, int round) INLINED {
    const int sender = team.own() ^ (round * WARPGROUP);
    UNROLL
    for (int i = 0; i < ROUND; i += 4) store_run<FFN_FLOAT32, 4>(staging, i * team.threads + 4 * sender, given + i);
    team.sync();
    UNROLL
    for (int i = 0; i < ROUND; i += 4)
      load_run<FFN_FLOAT32, 4>(staging, i * team.threads + 4 * (sender ^ WARPGROUP), given + i);
  };
  team.sync();  // the room is free
  UNROLL
  for (int round = 0; round < 2; round++)
    if (warp_index() / 4 == 1)
      trade(sums + (2 + round) * ROUND, round);
    else
      trade(sums + round * ROUND, round);
  team.sync();
}

struct tile_place {
  row_span tokens;
  int column;
};

template <ffn_dtype DTYPE>
DEVICE void finish_long_tile(const ffn_product &p, const wgmma_memory &memory, tile_place tile, consumers team,
                             float (&sums)[FFN_LONG_TILE_TOKENS / 2]) {
  constexpr int TOKENS = FFN_LONG_TILE_TOKENS / 2;
  const int warp = warp_index() - 4;
  tile.tokens = part_of(tile.tokens, warp / 4, TOKENS);
  tall_output<DTYPE, TOKENS, false, tile_place> output(p, memory, tile, warp, 1);
  output.begin_tile();
  trade_halves(sums, (float *)memory.staging(), team);
  auto &halves = *(float(*)[2][TOKENS / 2]) sums;
  if (tile.tokens.count > 0) output.finish_lines(halves);
  __syncwarp();  // or the compiler takes the next tile for divergent
}

// The same with splits, where a block has no further tile. Each warpgroup of the cluster adds up and finishes both
// halves of some tokens, in order of split. The block must then wait_for_cluster before it exits.
//
// Only for a product that ffn_has_plain_epilogue, since with splits a tall_output does not ask for its biases.
template <ffn_dtype DTYPE>
DEVICE void finish_split_long_tile(const ffn_product &p, const wgmma_memory &memory, tile_place tile, int split,
                                   consumers team, const float (&sums)[FFN_LONG_TILE_TOKENS / 2]) {
  constexpr int MOST = FFN_LONG_TILE_TOKENS / 4;
  const int warp = warp_index() - 4, splits = memory.plan.splits, all_tokens = tile.tokens.count;
  const int octets = units_in(all_tokens, 8 * 2 * splits), part = 2 * split + warp / 4;
  tile.tokens = part_of(tile.tokens, part, 8 * octets);
  tall_output<DTYPE, MOST, false, tile_place> output(p, memory, tile, warp, 1);

  float *const published = (float *)memory.base;  // as [octet][thread][4]
  team.sync();                                    // the ring is free
  UNROLL
  for (int i = 0; i < FFN_COUNT(sums); i += 4)
    store_run<FFN_FLOAT32, 4>(published, i * team.threads + 4 * team.own(), sums + i);
  share_with_cluster();
  output.begin_tile();

  const float *first = published + 4 * (part * octets * team.threads + threadIdx.x % WARPGROUP);
  const auto load = [&](int other, float(&parts)[2][MOST / 2]) INLINED {
    const four *from = (const four *)pointer_in_block(first, other);
    UNROLL
    for (int i = 0; i < 2 * MOST / 8; i++) {
      const int octet = i / 2, half = i % 2;
      const four loaded = 8 * octet < tile.tokens.count ? from[octet * team.threads + half * WARPGROUP] : four{};
      UNROLL
      for (int j = 0; j < 4; j++) parts[half][4 * octet + j] = loaded.at[j];
    }
  };
  float totals[2][MOST / 2], more[2][MOST / 2];
  load(0, totals);
  ROLLED
  for (int other = 1; other < splits; other++) {
    load(other, more);
    UNROLL
    for (int i = 0; i < MOST; i++) totals[i % 2][i / 2] += more[i % 2][i / 2];
  }
  if (tile.tokens.count > 0) output.finish_lines(totals);
  __syncwarp();
  arrive_at_cluster();  // every sum that was loaded has been stored, so this needs no fence
}
