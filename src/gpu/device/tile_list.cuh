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
  bool by_slot;  // there is one token, so each slot is a group and nothing needs sorting
  int tokens;    // in a tile at most
  uint32_t rows, columns, end;

  // Called by every thread. `rows` counts the tiles of tokens of a dense product.
  //
  // Finding a group's tile takes about as long as multiplying a short one, so the first are found side by side.
  __device__ tile_list(const ffn_product &p, ffn_listed_groups &groups, bool grouped, int tokens, uint32_t rows,
                       uint32_t columns)
      : p(p),
        groups(groups),
        grouped(grouped),
        by_slot(grouped && ffn_has_a_group_a_slot(&p.groups)),
        tokens(tokens),
        rows(rows),
        columns(columns),
        end(rows * columns) {
    if (by_slot) {
      end = (uint32_t)p.m * columns;
    } else if (grouped) {
      if (!p.groups.settled) let_next_kernel_start(false);
      build_group_table(p, tokens, groups.table);
      end = count_units(groups.table) * columns;
      const uint32_t index = blockIdx.x + threadIdx.x * gridDim.x;
      if (threadIdx.x < FFN_COUNT(groups.first_tiles) && index < end) groups.first_tiles[threadIdx.x] = find(index);
    }
    __syncthreads();
    if (by_slot && !p.groups.settled) let_next_kernel_start(false);
  }

  __device__ uint32_t units() const { return by_slot ? (uint32_t)p.m : grouped ? count_units(groups.table) : 1; }

  // Negative for a slot that names none.
  __device__ int32_t expert_of_unit(uint32_t unit) const {
    if (!by_slot) return grouped ? find(unit * columns).tokens.expert : 0;
    const uint64_t id = ffn_index_at(&p.groups.unsorted.ids, 0, unit);
    return id < (uint64_t)p.groups.experts ? (int32_t)id : -1;
  }

  __device__ ffn_group_tile find(uint32_t index) const {
    const group_tile tile = find_group_tile(p, groups.table, tokens, columns, BAND, index);
    const row_span part = part_of(tile.group, tile.position.row, tokens);
    return {{part.expert, (int32_t)part.first, part.count}, (int32_t)tile.position.column};
  }

  // `index` is the block's tile number `round`. A tile may have no tokens.
  __device__ block_tile at(uint32_t index, int round) const {
    if (by_slot) {
      const uint32_t slot = index / columns;
      const int32_t expert = expert_of_unit(slot);
      return {{slot, expert >= 0, expert}, index - slot * columns};
    }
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
