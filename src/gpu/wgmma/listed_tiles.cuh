// The tiles of a block, found side by side at its start. Otherwise each of twenty warps would find every tile for
// itself, between the products.
#pragma once

#include <stddef.h>

#include "gpu/wgmma/shares.cuh"

// It has no tokens if it ends the list.
struct listed_tile {
  int first_token, tokens, expert, column;
  int first_step, end_step;
  int earlier_blocks;  // that have the steps before these, if the tile is shared
  int padding;
};

// As a wgmma_schedule without pairs. LONG tiles have no groups.
template <bool LONG>
struct listed_tiles {
  static constexpr int pair = 1, member = 0;
  int split;
  row_span tokens;  // of the current tile
  int column, first_step, end_step;

  // Called by every thread, before a barrier. A group's tiles are full but for the last, which then costs little.
  DEVICE void make_list(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own) {
    const ffn_wgmma_plan &plan = memory.plan;
    const ffn_wgmma_grid &grid = plan.body;
    const bool grouped = !LONG && p.groups.experts;
    if (grouped) build_group_table(p, grid.tile_tokens, memory.table());
    if (warp_index() * WARP > FFN_MOST_LISTED_TILES) return;
    const uint32_t units = grouped ? count_units(memory.table()) * grid.columns : grid.units;
    const uint32_t clusters = grouped ? blocks_for_even_rounds(units, count_clusters()) : count_clusters();
    const uint32_t whole_units = units - own.shares.units, split = rank_in_cluster();
    const uint64_t unit = index_of_cluster() + (uint64_t)threadIdx.x * clusters;
    piece_of_unit piece = {(uint32_t)unit, plan.split_starts[split], plan.split_starts[split + 1]};
    // Only groups that overlap can have more tiles than the launch has room for.
    piece.exists = index_of_cluster() < clusters && unit < whole_units && threadIdx.x < FFN_MOST_LISTED_TILES;
    if (own.shares.units && unit >= whole_units)
      piece = piece_of_share(plan, own, whole_units, threadIdx.x - whole_units / clusters);

    listed_tile &listed = list_in(memory)[threadIdx.x];
    listed = {0, 0, 0, 0, piece.first_step, piece.end_step, piece.earlier_blocks};
    if (!piece.exists) return;
    group_tile found = {{0, (int)p.m}};
    if (grouped)
      found = find_group_tile(p, memory.table(), grid.tile_tokens, grid.columns, plan.band, piece.unit);
    else
      found.position = tile_at(piece.unit, grid.rows, grid.columns, plan.band);
    const row_span part = part_of(found.group, found.position.row, grid.tile_tokens);
    listed.first_token = (int)part.first;
    listed.tokens = part.count;
    listed.expert = part.expert;
    listed.column = (int)found.position.column * plan.tile_outputs;
  }

  __device__ listed_tiles(const ffn_product &p, const wgmma_memory &memory)
      : split(rank_in_cluster()), p(p), memory(memory) {}

  // Called by a whole warp.
  __device__ bool next() {
    done++;
    read_tile();
    return tokens.count > 0;
  }

  // Reading it again spares the registers that would hold it meanwhile. The counts pass through a shuffle, so that
  // ptxas knows them to be the same in every lane. Otherwise the main loops would get no uniform registers, and spill.
  __device__ void read_tile() {
    const listed_tile &tile = current();
    const int word = (&tile.first_token)[threadIdx.x % 8];
    const auto uniform = [&](size_t offset) { return __shfl_sync(~0U, word, (int)(offset / sizeof word)); };
    tokens = {tile.first_token, uniform(offsetof(listed_tile, tokens)), LONG ? 0 : tile.expert};
    if (grouped()) tokens.order = order_of(p, memory.table());
    column = tile.column;
    first_step = uniform(offsetof(listed_tile, first_step));
    end_step = uniform(offsetof(listed_tile, end_step));
  }

  __device__ const listed_tile &current() const { return list_in(memory)[done - 1]; }

  // While weights stream in, a load takes microseconds. So each of the tile's first consumers copies one of its rows of
  // the output ahead, into alternate buffers. They must wait for their copies, and then meet, before they read them.
  __device__ void ask_for_rows(int thread) const {
    if (grouped() && p.groups.order && thread < tokens.count)
      copy_word_async(shared_address(own_rows() + thread), p.groups.order + tokens.first + thread);
    commit_copies();
  }

  // As read_tile, with those rows.
  __device__ void read_tile_for_output() {
    read_tile();
    if (grouped() && p.groups.order) tokens = {0, tokens.count, tokens.expert, own_rows()};
  }

  __device__ bool grouped() const { return !LONG && p.groups.experts; }

 private:
  const ffn_product &p;
  const wgmma_memory &memory;
  int done = 0;

  __device__ int32_t *own_rows() const {
    return (int32_t *)(list_in(memory) + FFN_MOST_LISTED_TILES + 1) + done % 2 * FFN_DECODING_MAX_TOKENS;
  }

  // It ends with an empty tile. It and the rows lie just before the barriers.
  DEVICE listed_tile *list_in(const wgmma_memory &memory) {
    return (listed_tile *)(memory.barriers() - FFN_TILE_LIST_BYTES);
  }
};
