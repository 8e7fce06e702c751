// The group scheduler of every product kernel. It assumes no warp width.
//
// Each block reads the offsets, or sorts the ids, for itself. So the host never learns the routing, and no launch is
// spent on planning. Tiles are numbered group by group.
#pragma once

#include "gpu/device/group_table.h"
#include "gpu/device/tile_order.cuh"

// The tokens of one tile.
struct row_span {
  int64_t first;
  int count;
  int32_t expert = 0;
  const int32_t *order = nullptr;

  __device__ int64_t out_row(int i) const { return order ? order[first + i] : first + i; }
  __device__ int64_t x_row(const ffn_product &p, int i) const {
    return p.groups.rows_per_x > 1 ? (uint32_t)out_row(i) / (uint32_t)p.groups.rows_per_x : out_row(i);
  }
};

DEVICE row_span dense_span(const ffn_product &p, int64_t first, int most) {
  return {first, (int)ffn_max(ffn_min(p.m - first, most), 0)};
}

DEVICE int units_in(int rows, int unit_rows) { return (uint32_t)(rows + unit_rows - 1) / (uint32_t)unit_rows; }

// Each thread finds its own slot's place, and then looks after one place. An expert's first stands for the whole group.
DEVICE void sort_slots(const ffn_product &p, ffn_group_table &table) {
  const int own = threadIdx.x, slots = (int)p.m;
  const int expert = own < slots ? ffn_expert_of_slot(&p.groups.unsorted, own, p.groups.experts) : p.groups.experts;
  const int key = expert * FFN_TABLE_ENTRIES + own;
  if (own < FFN_TABLE_ENTRIES) table.end_unit[own] = key;
  __syncthreads();
  if (own < slots) {
    const auto is_lower = [&](int other) { return (uint32_t)(other - key) >> 31; };  // a comparison is slower
    uint32_t place = 0;
#pragma unroll 4
    for (int other = 0; other < slots; other += 4) {
      const int4 keys = *(const int4 *)&table.end_unit[other];
      place += is_lower(keys.x) + is_lower(keys.y) + is_lower(keys.z) + is_lower(keys.w);
    }
    table.order[place] = own;
    table.group[place].expert = expert;
  }
  __syncthreads();
  if (own >= slots) return;
  ffn_group &group = table.group[own];
  const auto is_same = [&](uint32_t place) {
    return place < (uint32_t)slots && table.group[place].expert == group.expert;
  };
  int rows = group.expert < p.groups.experts && !is_same(own - 1);
  for (; rows && is_same(own + rows); rows++) {
    while (is_same(own + rows + 4)) rows += 4;
  }
  group.first = own;
  group.rows = rows;
}

// Called by every thread of a block of at least FFN_TABLE_ENTRIES.
DEVICE void build_group_table(const ffn_product &p, int unit_rows, ffn_group_table &table) {
  const bool sorts = p.groups.unsorted.ids.data;
  const int entry = threadIdx.x, run = units_in(p.groups.experts, FFN_TABLE_ENTRIES), m = (int)p.m;
  const int entries = sorts ? m : units_in(p.groups.experts, run);
  int units = 0;  // counts stop at m, which only groups that overlap can reach
  if (sorts) {
    sort_slots(p, table);
    if (entry < entries) units = units_in(table.group[entry].rows, unit_rows);
  } else if (entry < entries) {
    ROLLED
    for (int expert = min((entry + 1) * run, p.groups.experts) - 1; expert >= entry * run; expert--) {
      table.group[entry] = ffn_group_of(&p.groups, expert, m);
      units = min(units + units_in(table.group[entry].rows, unit_rows), m);
    }
  }
  if (entry == 0) table.entries = entries;
  for (int distance = 1;; distance *= 2) {
    if (entry < entries) table.end_unit[entry] = units;
    __syncthreads();
    if (distance >= entries) return;
    if (entry >= distance && entry < entries) units = min(units + table.end_unit[entry - distance], m);
    __syncthreads();
  }
}

DEVICE uint32_t count_units(const ffn_group_table &table) { return table.end_unit[table.entries - 1]; }

DEVICE const int32_t *order_of(const ffn_product &p, const ffn_group_table &table) {
  return p.groups.unsorted.ids.data ? table.order : p.groups.order;
}

struct group_tile {
  row_span group;  // all of it
  int units;       // in the group
  tile_position position;
};

// `index` is below count_units(table) · columns.
DEVICE group_tile find_group_tile(const ffn_product &p, const ffn_group_table &table, int unit_rows, uint32_t columns,
                                  uint32_t band, uint32_t index) {
  const int unit = index / columns;
  int entry = 0;
  UNROLL
  for (int step = FFN_TABLE_ENTRIES / 2; step > 0; step /= 2)
    if (entry + step < table.entries && table.end_unit[entry + step - 1] <= unit) entry += step;

  ffn_group group = table.group[entry];
  int first_unit = entry ? table.end_unit[entry - 1] : 0, units = units_in(group.rows, unit_rows);
  while (first_unit + units <= unit) {
    first_unit += units;
    group = ffn_group_of(&p.groups, group.expert + 1, p.m);
    units = units_in(group.rows, unit_rows);
  }
  const uint32_t within = index - first_unit * columns;
  group_tile tile = {{group.first, group.rows, group.expert, order_of(p, table)}, units, {0, within}};
  if (units > 1) tile.position = tile_at(within, units, columns, band);
  return tile;
}

DEVICE row_span part_of(row_span group, int part, int part_rows) {
  return {group.first + part * part_rows, max(min(group.count - part * part_rows, part_rows), 0), group.expert,
          group.order};
}

// How many of the `available` persistent blocks should share the tiles. A last round that few blocks take part in would
// leave memory idle, so all rounds are made equally wide.
DEVICE uint32_t blocks_for_even_rounds(uint32_t tiles, uint32_t available) {
  const uint32_t rounds = max((tiles + available - 1) / available, 1U);
  return (tiles + rounds - 1) / rounds;
}

struct block_tile {
  row_span tokens;
  uint32_t column;  // in tiles
};

// For kernels with a block for each tile. A grouped launch has blocks for the worst case; those left over get no
// tokens.
template <bool GROUPED>
DEVICE block_tile tile_of_block(const ffn_product &p, int tile_tokens, int tile_outputs) {
  constexpr int BAND = 16;
  const uint32_t columns = (uint32_t)ffn_ceil_div(p.n, tile_outputs);
  if constexpr (GROUPED) {
    __shared__ ffn_group_table table;
    build_group_table(p, tile_tokens, table);
    if (blockIdx.x / columns >= count_units(table)) return {};
    const group_tile tile = find_group_tile(p, table, tile_tokens, columns, BAND, blockIdx.x);
    return {part_of(tile.group, tile.position.row, tile_tokens), tile.position.column};
  } else {
    const tile_position tile = tile_at(blockIdx.x, gridDim.x / columns, columns, BAND);
    return {dense_span(p, (int64_t)tile.row * tile_tokens, tile_tokens), tile.column};
  }
}
