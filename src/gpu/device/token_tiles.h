// How many tokens a plan should reckon with, though the routing is unknown to the host.
#pragma once

#include <math.h>

#include "core/product.h"
#include "gpu/device/group_table.h"

// The tokens that a tile should have room for: routing is taken to be even, within three standard deviations.
static inline int64_t ffn_tokens_to_expect(const ffn_product *p) {
  if (!p->groups.experts) return p->m;
  const double mean = (double)p->m / p->groups.experts;
  return ffn_max(ffn_min((int64_t)ceil(mean + 3 * sqrt(mean)), p->groups.most_rows), 1);
}

// Tiles of tokens, in the worst case if there are groups.
static inline int64_t ffn_token_tiles(const ffn_product *p, int tile_tokens) {
  return ffn_most_units(p->m, ffn_max(p->groups.experts, 1), tile_tokens);
}
