// What a persistent block of a grouped product keeps in shared memory. See tile_list.cuh.
#pragma once

#include "gpu/device/group_table.h"

FFN_INLINE bool ffn_has_a_group_a_slot(const ffn_groups *groups) {
  return groups->unsorted.ids.data && groups->most_rows == 1;
}

typedef struct {
  ffn_group tokens;
  int32_t column;  // in tiles
} ffn_group_tile;

typedef struct {
  ffn_group_table table;
  ffn_group_tile first_tiles[32];
} ffn_listed_groups;
