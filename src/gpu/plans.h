// The host side of each kernel: what it accepts, and how it is laid out and launched.
#pragma once

#include "core/gating.h"
#include "core/product.h"
#include "gpu/kernels/tiles.h"

typedef ffn_status ffn_gpu_runner(const ffn_context *context, const char *name, const ffn_product *product);
ffn_gpu_runner ffn_run_ring, ffn_run_wgmma, ffn_run_mma, ffn_run_portable_dot, ffn_run_portable_tile;

ffn_status ffn_run_act_and_mul(const ffn_context *context, const char *name, const ffn_gating *job);

bool ffn_ring_accepts(const ffn_product *product);
bool ffn_tiles_accept(const ffn_product *product);  // what the wgmma kernel takes, and the mma kernel at most
bool ffn_mma_accepts(const ffn_product *product);
ffn_tile_layout ffn_tile_layout_of(const ffn_product *product);

// Whether every run of 16-bit elements, `stride` apart, starts on the 16-byte boundary that asynchronous copies need.
static inline bool ffn_runs_aligned(const void *data, int64_t stride) {
  return (uintptr_t)data % 16 == 0 && stride % 8 == 0;
}
