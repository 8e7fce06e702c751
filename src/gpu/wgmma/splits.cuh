// With k split, each block of a cluster leaves its sums in its own, now idle, ring, a row for each token. Then it adds
// up a share of the tokens from all the blocks, in order of split. The producers have exited, or will, so the cluster's
// barriers do not count them.
#pragma once

#include "gpu/wgmma/loads.cuh"

// The threads after the producers'.
struct consumers {
  int threads;

  // What follows from it is cheaper to work out again than to keep.
  DEVICE int own() { return known_from_here(threadIdx.x) - WARPGROUP; }
  __device__ void sync() const { sync_all_consumers(threads); }
};

// Sums in shared memory. A row has the tile's first half and then its second.
struct sum_rows {
  float *data;
  int pitch;
  row_span tokens;

  __device__ int fours() const { return tokens.count * pitch / 4; }
};

// Where the sums go, once every warpgroup has finished with the ring.
DEVICE float *claim_ring_for_sums(const wgmma_memory &memory) {
  sync_some_threads(memory.plan.warpgroups * WARPGROUP);
  return (float *)memory.base;
}

// Replaces the rows, padding and all, by copy_of(0) + copy_of(1) + ..., of which they are one. A thread has the loads
// of so many PLACES under way together.
template <int PLACES, class CopyOf>
DEVICE void add_copies(const sum_rows &rows, int copies, consumers team, CopyOf copy_of) {
  const int end = rows.fours();
  ROLLED
  for (int first = team.own(); first < end; first += PLACES * team.threads) {
    const auto place = [&](int i) { return first + i * team.threads; };
    four totals[PLACES];
    const auto load = [&](int copy, four(&parts)[PLACES]) {
      const four *from = (const four *)copy_of(copy);
      UNROLL
      for (int i = 0; i < PLACES; i++) parts[i] = i == 0 || place(i) < end ? from[place(i)] : four{};
    };
    load(0, totals);
    ROLLED
    for (int copy = 1; copy < copies; copy += 2) {
      four parts[2][PLACES];
      load(copy, parts[0]);
      const auto add = [&](const four(&more)[PLACES]) {
        UNROLL
        for (int i = 0; i < 4 * PLACES; i++) totals[i / 4].at[i % 4] += more[i / 4].at[i % 4];
      };
      if (copy + 1 < copies) load(copy + 1, parts[1]);
      add(parts[0]);
      if (copy + 1 < copies) add(parts[1]);
    }
    UNROLL
    for (int i = 0; i < PLACES; i++)
      if (i == 0 || place(i) < end) ((four *)rows.data)[place(i)] = totals[i];
  }
}

template <class Schedule>
DEVICE sum_rows share_of_split(sum_rows rows, const ffn_wgmma_plan &plan, const Schedule &tiles) {
  const int tokens = units_in(rows.tokens.count, plan.splits);
  return {rows.data + tiles.split * tokens * rows.pitch, rows.pitch, part_of(rows.tokens, tiles.split, tokens)};
}

// Completes this block's share. The block must then wait_for_cluster before it exits, as others may still read from it.
template <int PLACES = 2, class Schedule>
DEVICE void add_splits(const sum_rows &share, const ffn_wgmma_plan &plan, const Schedule &tiles, consumers team) {
  share_with_cluster();
  add_copies<PLACES>(share, plan.splits, team,
                     [&](int split) { return pointer_in_block(share.data, tiles.member + split * tiles.pair); });
  arrive_at_cluster();  // every sum that was loaded has been stored, so this needs no fence
}
