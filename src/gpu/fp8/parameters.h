// The FP8 kernels, as the host sees them.
#pragma once

#include "core/narrowing.h"
#include "gpu/wgmma/parameters.h"

enum {
  FFN_FP8_HALF = FFN_E4M3_RUN,  // weight rows in each half of a tile, so that a tile's gated results are one run
  FFN_FP8_WIDTH = 2 * FFN_FP8_HALF,
  FFN_FP8_QUARTER = FFN_FP8_HALF / 2,  // weight rows that share a step's scale
  FFN_FP8_MAX_TOKENS = 2 * FFN_WGMMA_ROWS,
  FFN_FP8_THREADS = 3 * 128,
  FFN_FP8_STAGING = 2304,  // bytes through which a consumer warp's results leave
  FFN_NARROW_THREADS = 256,
  FFN_NARROW_BATCH = 4,  // chunks of 16 bytes for each thread
};

// What goes with the codes of one stage.
typedef struct {
  float x[FFN_FP8_MAX_TOKENS], weights[FFN_FP8_WIDTH / FFN_FP8_QUARTER];
  struct {
    float scale, bias;
  } columns[FFN_FP8_WIDTH];  // only in a tile's last step, and only if the plan has_columns
} ffn_fp8_factors;

// Where a weight's scales are applied: once to each column of the output, or else in every step.
typedef struct {
  bool by_row;
  uint32_t block_rows, block_steps;
  int64_t row_stride;  // between the scales of neighbouring outputs, if by_row
} ffn_fp8_scaling;

typedef struct {
  ffn_wgmma_plan tiles;  // its staging is each stage's factors, and then the warps'
  ffn_fp8_scaling scaling[2];
  int halves;         // of a tile
  bool has_columns;   // a bias, alpha, or scales by row
  bool stores_lines;  // out has a 16-bit type, and rows of whole aligned chunks; so has any residual
} ffn_fp8_plan;

FFN_EXTERN_C const void *ffn_fp8_kernel(bool grouped);                   // takes an ffn_product and an ffn_fp8_plan
FFN_EXTERN_C const void *ffn_narrow_kernel(ffn_dtype dtype);             // takes an ffn_narrowing
FFN_EXTERN_C const void *ffn_narrow_norm_kernel(ffn_dtype chunk_dtype);  // as ffn_normalize_kernel
