// The light kernel, as the host sees it. It takes an ffn_product and an ffn_light_plan.
#pragma once

#include "gpu/device/layouts.h"

enum {
  FFN_LIGHT_THREADS = 256,
  FFN_LIGHT_SIDE = 32,  // of a square of rows and inputs
};

// Neighbouring lanes read neighbouring elements: along k if it is `by_rows`, and else across.
typedef struct {
  const char *data;
  int lane_bytes, warp_bytes;  // strides
  int rows;
  bool by_rows;
} ffn_light_operand;

typedef struct {
  ffn_light_operand x, halves[2];
  int k, tile_outputs, second_half;  // the last is its first row in a tile
  uint32_t tiles;                    // across the outputs
} ffn_light_plan;

// A block has so many squares of tokens: 1 or 2.
FFN_CONSTEXPR int ffn_light_shared_bytes(int squares) {
  return FFN_LIGHT_SIDE * (squares * (FFN_LIGHT_SIDE + 4) + 2 * (FFN_LIGHT_SIDE + 1)) * (int)sizeof(float);
}
FFN_EXTERN_C const void *ffn_light_kernel(ffn_dtype dtype, int squares);
