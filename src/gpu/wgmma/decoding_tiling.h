// Chooses how the wgmma kernel for quantised weights divides a product.
#pragma once

#include "gpu/wgmma/cost.h"
#include "gpu/wgmma/decoding_parameters.h"

typedef struct {
  ffn_wgmma_shape shape;
  int phases, segment;  // as in an ffn_decoding_plan
  int64_t waves;
  int64_t shared_units;  // as in an ffn_shares
} ffn_decoding_tiling;

static inline bool ffn_is_long_tile(const ffn_wgmma_shape *shape) { return shape->tokens == FFN_LONG_TILE_TOKENS; }

// Whether its blocks may share tiles, for which they need a workspace.
bool ffn_may_share_tiles(const ffn_product *product);

ffn_decoding_tiling ffn_choose_decoding_tiling(const ffn_wgmma_chip *chip, const ffn_product *product);

// Whether each block ends after one tile, whose sums may then take the place of its rings. That leaves out a long tile
// with no splits, which trades its halves in the staging.
bool ffn_has_one_tile(const ffn_product *p, const ffn_decoding_tiling *t);
