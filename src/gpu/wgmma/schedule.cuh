// Which tiles, and which part of k, a block of the wgmma kernel computes. Producers and consumers each walk their own
// copy, and the main loop knows tiles only through it.
#pragma once

#include "gpu/device/groups.cuh"
#include "gpu/device/ptx_sm90.cuh"
#include "gpu/wgmma/parameters.h"

template <bool GROUPED>
struct wgmma_schedule {
  int pair;           // blocks that share their weights: 1 or 2
  int member, split;  // this block's place in its pair, and its pair's in the cluster
  int first_step, end_step;
  row_span tokens;  // of the current tile
  int column;
  bool in_tail = false;

  // A grouped schedule's table must have been built.
  __device__ wgmma_schedule(const ffn_product &p, const ffn_wgmma_plan &plan, const ffn_group_table &table)
      : p(p), plan(plan), table(table) {
    pair = plan.pair;
    member = rank_in_cluster() & (pair - 1);
    split = GROUPED ? 0 : rank_in_cluster() >> (pair - 1);
    const int layer_start = blockIdx.y * plan.split_starts[1];
    first_step = GROUPED ? 0 : layer_start + plan.split_starts[split];
    end_step = GROUPED ? plan.steps : min(layer_start + plan.split_starts[split + 1], plan.steps);
    unit = index_of_cluster();
    units = GROUPED ? count_units(table) * plan.body.columns : plan.body.units + plan.tail.units;
    clusters = GROUPED ? blocks_for_even_rounds(units, count_clusters()) : count_clusters();
    if (unit >= clusters) units = 0;
  }

  // Moves on to the next tile. The second of a pair may have no tokens; it still loads its share of the weights.
  __device__ bool next() {
    if (unit >= units) return false;
    tile_position tile;
    if (GROUPED) {  // a group is cut into equal tiles
      const group_tile found =
          find_group_tile(p, table, pair * plan.body.tile_tokens, plan.body.columns, plan.band, unit);
      tile = found.position;
      tokens = part_of(found.group, tile.row * pair + member, 8 * units_in(found.group.count, 8 * pair * found.units));
    } else {
      in_tail = unit >= plan.body.units;
      const ffn_wgmma_grid &grid = in_tail ? plan.tail : plan.body;
      tile = tile_at(in_tail ? unit - plan.body.units : unit, grid.rows, grid.columns, plan.band);
      if (in_tail) tile.column += plan.body.columns;
      const int first = (tile.row * pair + member) * grid.tile_tokens;
      tokens = {first, max(min((int)p.m - first, grid.tile_tokens), 0)};
    }
    column = tile.column * plan.tile_outputs;
    unit += clusters;
    return true;
  }

  // The rank, in the cluster, of the first block of this block's pair.
  __device__ int pair_rank() const { return split * pair; }

 private:
  const ffn_product &p;
  const ffn_wgmma_plan &plan;
  const ffn_group_table &table;
  uint32_t unit, units, clusters;
};
