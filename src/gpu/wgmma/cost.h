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
  bool stores_splits;  // in the workspace, where they would otherwise meet in a cluster
  // These follow from the above.
  int warpgroups, cluster, stages, stage_bytes, staging_bytes;
  int64_t unit_rows, unit_columns;  // of one group, if there are groups
  int tail_tokens;                  // of a tile in the last tail_columns of those columns
  int64_t tail_rows, tail_columns;
} ffn_wgmma_shape;

// X(name, for weights that stream from memory, for those that the cache may hold). `ffnkit-fit` fits the first column
// to the times of every shape, and `ffnkit-fit --cached` the second.
//
// A step is FFN_TILE_DEPTH inputs. A tile's area is its tokens times its weight rows, over FFN_WGMMA_ROWS. Weights are
// reread if there is more than one row of tiles.
#define FFN_WGMMA_COSTS(X)                                                                                           \
  X(tensor_cycles_per_area, 2.4354, 2.44) /* in a step */                                                            \
  X(tall_handicap_tokens, 5, 17.7)        /* added to a tall tile's */                                               \
  X(throttling_share, 0.03, 0.05)         /* of the clock, to the power that unpaired blocks draw over many waves */ \
  X(load_latency_us, 1.21, 1.38)                                                                                     \
  X(copy_cycles_per_step, 217.8, 138)                                                                                \
  X(copy_cycles_per_row, 0.4554, 0.468)                                                                              \
  X(cache_bytes_per_cycle, 5606, 4080)                                                                               \
  X(paired_cache_bytes_per_cycle, 4141.4, 4000)   /* if weights are reread */                                        \
  X(straddling_cache_bytes_per_cycle, 4500, 4500) /* this and the next three: of rows that straddle its lines */     \
  X(straddling_x_share, 0.697, 0.697)             /* more work for the cache */                                      \
  X(straddling_weight_share, 0.359, 0.359)                                                                           \
  X(straddling_cycles_per_row, 0.125, 0.125)                                                                         \
  X(memory_share, 0.88894, 1.5)      /* of the nominal bandwidth */                                                  \
  X(idle_memory_share, 0.04, 0.0172) /* see memory_time */                                                           \
  X(reread_memory_share, 0.2, 0.157)                                                                                 \
  X(launch_us, 0, 3.33)                                                                                              \
  X(start_us, 2.34, 0.196) /* of a full chip; idle multiprocessors let the neighbouring kernels overlap */           \
  X(start_us_per_row, 1.5e-3, 0.000442)                                                                              \
  X(start_us_per_token, 0, 0.000776)                                                                                 \
  X(pair_start_us, 0.7, 0.0908)                                                                                      \
  X(reread_pair_start_us, 0.7, 0.5)                                                                                  \
  X(tall_start_us, 0.7, 0.243)                                                                                       \
  X(wave_start_us, 1.0, 0.172) /* if weights are not reread */                                                       \
  X(split_us, 1.5, 0.898)                                                                                            \
  X(split_cycles_per_sum, 0.3762, 0.329)                                                                             \
  X(reread_split_share, 0.20114, 0.206) /* of the time to read the weights */                                        \
  X(stored_split_us, 2, 2)                                                                                           \
  X(stored_bytes_per_cycle, 1500, 1500) /* of the splits' sums */                                                    \
  X(store_cycles_per_area, 0, 8.88)                                                                                  \
  X(gate_cycles_per_area, 6.138, 10)                                                                                 \
  X(activation_cycles_per_area, 20, 20) /* without a gate */                                                         \
  X(tail_share, 0.02, 0.00125)          /* this and the next: the overlap with the next kernel that a tail loses */  \
  X(tail_us, 1.5, 0.226)

#define FFN_COST_FIELD(name, streamed, cached) double name;
typedef struct {
  FFN_WGMMA_COSTS(FFN_COST_FIELD)
} ffn_wgmma_costs;

const ffn_wgmma_costs *ffn_wgmma_costs_for(const ffn_product *p);

double ffn_wgmma_microseconds(const ffn_wgmma_costs *costs, const ffn_wgmma_chip *chip, const ffn_product *p,
                              const ffn_wgmma_shape *shape);
