// The tiles of a block, found side by side at its start. Otherwise each of twenty warps would find every tile for
// itself, between the products.
#pragma once

#include "gpu/wgmma/decoding_parameters.h"
#include "gpu/wgmma/loads.cuh"

// As a wgmma_schedule without pairs. The product says whether it has groups.
struct listed_tiles {
  static constexpr int pair = 1, member = 0;
  int split, first_step, end_step;
  row_span tokens;  // of the current tile
  int column;

  // Called by every thread, before a barrier. A group's tiles are full but for the last, which then costs little.
  DEVICE void make_list(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &) {
    const ffn_wgmma_plan &plan = memory.plan;
    const ffn_wgmma_grid &grid = plan.body;
    const bool grouped = p.groups.experts;
    if (grouped) build_group_table(p, grid.tile_tokens, memory.table());
    if (warp_index() * WARP > FFN_MOST_LISTED_TILES) return;
    const uint32_t units = grouped ? count_units(memory.table()) * grid.columns : grid.units;
    const uint32_t clusters = grouped ? blocks_for_even_rounds(units, count_clusters()) : count_clusters();
    const uint64_t unit = index_of_cluster() + (uint64_t)threadIdx.x * clusters;
    int4 &listed = list_in(memory)[threadIdx.x];
    // Only groups that overlap can have more tiles than the launch has room for.
    if (index_of_cluster() >= clusters || unit >= units || threadIdx.x == FFN_MOST_LISTED_TILES) {
      listed = {};
      return;
    }
    group_tile found = {{0, (int)p.m}};
    if (grouped)
      found = find_group_tile(p, memory.table(), grid.tile_tokens, grid.columns, plan.band, (uint32_t)unit);
    else
      found.position = tile_at((uint32_t)unit, grid.rows, grid.columns, plan.band);
    const row_span part = part_of(found.group, found.position.row, grid.tile_tokens);
    listed = {(int)part.first, part.count, part.expert, (int)found.position.column * plan.tile_outputs};
  }

  __device__ listed_tiles(const ffn_product &p, const wgmma_memory &memory)
      : split(rank_in_cluster()),
        first_step(memory.plan.split_starts[split]),
        end_step(memory.plan.split_starts[split + 1]),
        p(p),
        memory(memory) {}

  // Called by a whole warp.
  __device__ bool next() {
    done++;
    read_tile();
    return tokens.count > 0;
  }

  // Reading it again spares the registers that would hold it meanwhile. The count passes through a shuffle, so that
  // ptxas knows it to be the same in every lane. Otherwise the main loops would get no uniform registers, and spill.
  __device__ void read_tile() {
    const int4 &tile = list_in(memory)[done - 1];
    const int count = __shfl_sync(~0U, (&tile.x)[threadIdx.x % 4], 1);
    tokens = {tile.x, count, tile.z};
    if (grouped()) tokens.order = order_of(p, memory.table());
    column = tile.w;
  }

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

  __device__ bool grouped() const { return p.groups.experts; }

 private:
  const ffn_product &p;
  const wgmma_memory &memory;
  int done = 0;

  __device__ int32_t *own_rows() const {
    return (int32_t *)(list_in(memory) + FFN_MOST_LISTED_TILES + 1) + done % 2 * FFN_DECODING_MAX_TOKENS;
  }

  // It ends with an empty tile. It and the rows lie just before the barriers.
  DEVICE int4 *list_in(const wgmma_memory &memory) { return (int4 *)(memory.barriers() - FFN_TILE_LIST_BYTES); }
};
