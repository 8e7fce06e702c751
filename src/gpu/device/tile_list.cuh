// The tiles of a persistent block: number blockIdx.x and every gridDim.x-th after it.
#pragma once

#include "gpu/device/groups.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/device/tile_list.h"

struct tile_list {
  static constexpr int BAND = 16;
  const ffn_product &p;
  ffn_listed_groups &groups;
  bool grouped;
  int tokens;  // in a tile at most
  uint32_t rows, columns, end;

  // Called by every thread. `rows` counts the tiles of tokens of a dense product.
  //
  // Finding a group's tile takes about as long as multiplying a short one, so the first are found side by side.
  __device__ tile_list(const ffn_product &p, ffn_listed_groups &groups, bool grouped, int tokens, uint32_t rows,
                       uint32_t columns)
      : p(p), groups(groups), grouped(grouped), tokens(tokens), rows(rows), columns(columns), end(rows * columns) {
    if (grouped) {
      if (!p.groups.settled) let_next_kernel_start(false);
      build_group_table(p, tokens, groups.table);
      end = count_units(groups.table) * columns;
      const uint32_t index = blockIdx.x + threadIdx.x * gridDim.x;
      if (threadIdx.x < FFN_COUNT(groups.first_tiles) && index < end) groups.first_tiles[threadIdx.x] = find(index);
    }
    __syncthreads();
  }

  __device__ ffn_group_tile find(uint32_t index) const {
    const group_tile tile = find_group_tile(p, groups.table, tokens, columns, BAND, index);
    const row_span part = part_of(tile.group, tile.position.row, tokens);
    return {{part.expert, (int32_t)part.first, part.count}, (int32_t)tile.position.column};
  }

  // `index` is the block's tile number `round`.
  __device__ block_tile at(uint32_t index, int round) const {
    if (grouped) {
      const ffn_group_tile tile = round < FFN_COUNT(groups.first_tiles) ? groups.first_tiles[round] : find(index);
      return {{tile.tokens.first, tile.tokens.rows, tile.tokens.expert, order_of(p, groups.table)},
              (uint32_t)tile.column};
    }
    if (rows == 1) return {{0, (int)p.m}, index};
    const tile_position tile = tile_at(index, rows, columns, BAND);
    return {dense_span(p, (int64_t)tile.row * tokens, tokens), tile.column};
  }
};
