// Times the wgmma kernel in each shape that might be the best.
#pragma once

#include "gpu/wgmma/cost.h"

enum { MAX_SHAPES = 512 };

typedef struct {
  ffn_product product;
  int count;
  ffn_wgmma_shape shapes[MAX_SHAPES];
  double microseconds[MAX_SHAPES];
} timed_product;

typedef struct {
  ffn_wgmma_chip chip;
  int count;
  timed_product *products;
} timings;

// The products of real models or, if `cached`, of random sizes whose weights stay in the cache. Ends the program unless
// GPU 0 is a Hopper.
timings measure_all(bool cached);
