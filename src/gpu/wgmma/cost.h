// A model of the wgmma kernel's running time on a dense product.
#pragma once

#include "gpu/wgmma/parameters.h"

enum { FFN_WGMMA_MAX_CLUSTER = 8 };

typedef struct {
  double clock_mhz, memory_bytes_per_us;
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

// X(name, value). `ffnkit-fit` fits them to the times of every shape, and prints this list.
//
// A step is FFN_TILE_DEPTH inputs. A tile's area is its tokens times its weight rows, over FFN_WGMMA_ROWS. Weights are
// reread if there is more than one row of tiles.
#define FFN_WGMMA_COSTS(X)                                                                                     \
  X(tensor_cycles_per_area, 2.4354) /* in a step */                                                            \
  X(tall_handicap_tokens, 5)        /* added to a tall tile's */                                               \
  X(throttling_share, 0.03)         /* of the clock, to the power that unpaired blocks draw over many waves */ \
  X(load_latency_us, 1.21)                                                                                     \
  X(copy_cycles_per_step, 217.8)                                                                               \
  X(copy_cycles_per_row, 0.4554)                                                                               \
  X(cache_bytes_per_cycle, 5606)                                                                               \
  X(paired_cache_bytes_per_cycle, 4141.4) /* if weights are reread */                                          \
  X(memory_share, 0.88894)                /* of the nominal bandwidth */                                       \
  X(idle_memory_share, 0.076)             /* lost for each idle multiprocessor to a busy one */                \
  X(reread_memory_share, 0.2)                                                                                  \
  X(start_us, 2.34) /* of a full chip; idle multiprocessors let the neighbouring kernels overlap */            \
  X(start_us_per_row, 1.5e-3)                                                                                  \
  X(pair_start_us, 0.7)                                                                                        \
  X(reread_pair_start_us, 0.7)                                                                                 \
  X(tall_start_us, 0.7)                                                                                        \
  X(wave_start_us, 1.0) /* if weights are not reread */                                                        \
  X(split_us, 1.5)                                                                                             \
  X(split_cycles_per_sum, 0.3762)                                                                              \
  X(reread_split_share, 0.20114) /* of the time to read the weights */                                         \
  X(gate_cycles_per_area, 6.138)                                                                               \
  X(tail_share, 0.02) /* this and the next: the overlap with the next kernel that a tail loses */              \
  X(tail_us, 1.5)

#define FFN_COST_FIELD(name, value) double name;
typedef struct {
  FFN_WGMMA_COSTS(FFN_COST_FIELD)
} ffn_wgmma_costs;

extern const ffn_wgmma_costs ffn_wgmma_fitted_costs;

double ffn_wgmma_microseconds(const ffn_wgmma_costs *costs, const ffn_wgmma_chip *chip, const ffn_product *p,
                              const ffn_wgmma_shape *shape);
