#pragma once

#include "gpu/ring/parameters.h"

// What a launch has, and how it is to use that.
typedef struct {
  int64_t blocks;
  int shared_bytes;
  int fewest_stages;
  bool hopper;
  bool is_halved;
  bool keeps_whole_x;  // for all of a block's tiles, without a norm
} ffn_ring_choice;

// A plan with its tiles, its stages and the places in shared memory.
ffn_ring_plan ffn_lay_out_ring(const ffn_product *product, ffn_ring_choice choice);

// In the widest tile.
static inline int ffn_ring_weight_rows(const ffn_product *p, const ffn_ring_plan *plan) {
  return (plan->narrow_width + (plan->wide_tiles > 0)) * ffn_weight_count(p);
}
