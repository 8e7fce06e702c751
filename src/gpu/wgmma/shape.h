// Chooses the wgmma kernel's tile, pairing and split of k.
#pragma once

#include "gpu/wgmma/cost.h"

// Calls `visit` with each shape that is worth considering for a dense product.
typedef void ffn_shape_visitor(void *user_data, const ffn_wgmma_shape *shape);
void ffn_wgmma_each_shape(const ffn_wgmma_chip *chip, const ffn_product *product, ffn_tile_layout layout,
                          ffn_shape_visitor *visit, void *user_data);

ffn_wgmma_shape ffn_wgmma_choose_shape(const ffn_wgmma_chip *chip, const ffn_product *product, ffn_tile_layout layout);
