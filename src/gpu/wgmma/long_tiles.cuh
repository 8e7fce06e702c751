// As listed_tiles, for long tiles. They have no groups, but the last ones may be shared, so each has steps of its own.
#pragma once

#include <stddef.h>

#include "gpu/wgmma/shares.cuh"

// It has no tokens if it ends the list.
struct long_tile {
  int first_token, tokens, column;
  int first_step, end_step;
  int earlier_blocks;  // that have the steps before these
  int padding[2];      // to eight words, which read_tile spreads over the lanes
};

static_assert((FFN_MOST_LISTED_TILES + 1) * sizeof(long_tile) <= FFN_TILE_LIST_BYTES);

struct long_tiles {
  static constexpr int pair = 1, member = 0;
  int split;
  row_span tokens;  // of the current tile
  int column, first_step, end_step;

  // Called by every thread, before a barrier.
  DEVICE void make_list(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own) {
    const ffn_wgmma_plan &plan = memory.plan;
    const ffn_wgmma_grid &grid = plan.body;
    if (warp_index() * WARP > FFN_MOST_LISTED_TILES) return;
    const uint32_t whole_units = grid.units - own.shares.units, split = rank_in_cluster();
    const uint64_t unit = index_of_cluster() + (uint64_t)threadIdx.x * count_clusters();
    piece_of_unit piece = {(uint32_t)unit, plan.split_starts[split], plan.split_starts[split + 1], 0,
                           unit < whole_units};
    if (own.shares.units && unit >= whole_units)
      piece = piece_of_share(plan, own, whole_units, threadIdx.x - whole_units / count_clusters());

    long_tile &listed = list_in(memory)[threadIdx.x];
    listed = {0, 0, 0, piece.first_step, piece.end_step, piece.earlier_blocks};
    if (!piece.exists) return;
    const tile_position position = tile_at(piece.unit, grid.rows, grid.columns, plan.band);
    const row_span part = part_of({0, (int)p.m}, position.row, grid.tile_tokens);
    listed.first_token = (int)part.first;
    listed.tokens = part.count;
    listed.column = (int)position.column * plan.tile_outputs;
  }

  __device__ long_tiles(const ffn_product &, const wgmma_memory &memory) : split(rank_in_cluster()), memory(memory) {}

  // Called by a whole warp.
  __device__ bool next() {
    done++;
    read_tile();
    return tokens.count > 0;
  }

  // The counts pass through a shuffle, for the reason that listed_tiles gives.
  __device__ void read_tile() {
    const long_tile &tile = current();
    const int word = (&tile.first_token)[threadIdx.x % 8];
    const auto uniform = [&](size_t offset) { return __shfl_sync(~0U, word, (int)(offset / sizeof word)); };
    tokens = {tile.first_token, uniform(offsetof(long_tile, tokens))};
    column = tile.column;
    first_step = uniform(offsetof(long_tile, first_step));
    end_step = uniform(offsetof(long_tile, end_step));
  }

  __device__ const long_tile &current() const { return list_in(memory)[done - 1]; }

  DEVICE void ask_for_rows(int) { commit_copies(); }
  __device__ void read_tile_for_output() { read_tile(); }
  DEVICE bool grouped() { return false; }

 private:
  const wgmma_memory &memory;
  int done = 0;

  DEVICE long_tile *list_in(const wgmma_memory &memory) {
    return (long_tile *)(memory.barriers() - FFN_TILE_LIST_BYTES);
  }
};
