// Chooses the wgmma kernel's tile, pairing and split of k from a model of its running time.
#pragma once

#include "gpu/wgmma/parameters.h"

enum { FFN_WGMMA_MAX_CLUSTER = 8 };

typedef struct {
  int shared_bytes;
  int resident[FFN_WGMMA_MAX_CLUSTER + 1];  // clusters of each size that run at once
} ffn_wgmma_chip;

typedef struct {
  bool tall;
  int tokens, width;  // of a tile
  int pair, splits;
  // These follow from the above.
  int warpgroups, cluster, stages, stage_bytes, staging_bytes;
  int64_t unit_rows, unit_columns;  // of one group, if there are groups
  int tail_tokens;                  // of a tile in the last tail_columns of those columns
  int64_t tail_rows, tail_columns;
} ffn_wgmma_shape;

ffn_wgmma_shape ffn_wgmma_choose_shape(const ffn_wgmma_chip *chip, const ffn_product *product, ffn_tile_layout layout);
