// The host side of the tensor-core kernels: what each accepts, and how it is laid out and launched.
#pragma once

#include "gpu/kernels/tiles.h"
#include "gpu/plans.h"

ffn_gpu_runner ffn_run_ring, ffn_run_wgmma, ffn_run_mma;

bool ffn_ring_accepts(const ffn_product *product);
bool ffn_tiles_accept(const ffn_product *product);  // what the wgmma kernel takes, and the mma kernel at most
bool ffn_mma_accepts(const ffn_product *product);
ffn_tile_layout ffn_tile_layout_of(const ffn_product *product);

static inline bool ffn_experts_aligned(const ffn_product *p) {
  return (p->expert_stride[0] | p->expert_stride[1]) % 8 == 0;
}
