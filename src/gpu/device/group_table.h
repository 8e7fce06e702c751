// What a block of a grouped product keeps in shared memory to find its tiles. See groups.cuh.
#pragma once

#include "core/groups.h"

enum { FFN_TABLE_ENTRIES = 128 };  // also the most slots that a block sorts by itself

// A unit is as many rows of one group as a tile takes. An entry stands for a run of experts, and holds the first.
typedef struct {
  __attribute__((aligned(16))) int32_t end_unit[FFN_TABLE_ENTRIES];  // read four at a time
  int32_t entries;
  ffn_group group[FFN_TABLE_ENTRIES];
  int32_t order[FFN_TABLE_ENTRIES];
} ffn_group_table;

// The most units of `unit_rows` that m rows can make in groups that do not overlap.
FFN_INLINE int64_t ffn_most_units(int64_t m, int64_t experts, int64_t unit_rows) {
  return ffn_min(m, (m + experts * (unit_rows - 1)) / unit_rows);
}
