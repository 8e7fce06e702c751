#pragma once

#include "gpu/device/elements.cuh"

struct tile_position {
  uint32_t row, column;
};

// Numbers a grid of tiles down bands of `band` rows, so that tiles which run together share operands in the L2 cache.
DEVICE tile_position tile_at(uint32_t index, uint32_t rows, uint32_t columns, uint32_t band) {
  if (rows == 1) return {0, index};  // divisions would delay the start of a short kernel
  band = min(band, rows);
  const uint32_t first_row = index / (band * columns) * band, within = index % (band * columns);
  const uint32_t height = min(band, rows - first_row);
  return {first_row + within % height, within / height};
}
