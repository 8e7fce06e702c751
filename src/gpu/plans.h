// The host side of each kernel: what it accepts, and how it is laid out and launched.
#pragma once

#include "core/backend.h"
#include "gpu/group_table.h"
#include "gpu/kernels/tiles.h"

typedef ffn_status ffn_gpu_runner(const ffn_context *context, const char *name, const ffn_product *product);
ffn_gpu_runner ffn_run_ring, ffn_run_wgmma, ffn_run_mma, ffn_run_portable_dot, ffn_run_portable_tile;

ffn_status ffn_run_act_and_mul(const ffn_context *context, const char *name, const ffn_gating *job);
// Points the product at a copy of its x in the workspace.
ffn_status ffn_run_tidy(const ffn_context *context, const char *name, ffn_product *product, void *workspace);
ffn_status ffn_run_sort(const ffn_context *context, const char *name, const ffn_sorting *job);
ffn_status ffn_run_mix(const ffn_context *context, const char *name, const ffn_mixing *job);
ffn_status ffn_run_route(const ffn_context *context, const char *name, const ffn_routing *job);

ffn_status ffn_run_hadamard(const ffn_context *context, const char *name, const ffn_transform *job, void *workspace);
int64_t ffn_hadamard_workspace_bytes(const ffn_context *context, const ffn_transform *job);
bool ffn_hadamard_needs_sm80(const ffn_context *context, const ffn_transform *job);

bool ffn_ring_accepts(const ffn_product *product);
bool ffn_tiles_accept(const ffn_product *product);  // what the wgmma kernel takes, and the mma kernel at most
bool ffn_has_tidy_x(const ffn_product *product);
bool ffn_mma_accepts(const ffn_product *product);
ffn_tile_layout ffn_tile_layout_of(const ffn_product *product);

// Whether every run of 16-bit elements, `stride` apart, starts on the 16-byte boundary that asynchronous copies need.
static inline bool ffn_runs_aligned(const void *data, int64_t stride) {
  return (uintptr_t)data % 16 == 0 && stride % 8 == 0;
}

static inline bool ffn_experts_aligned(const ffn_product *p) {
  return (p->expert_stride[0] | p->expert_stride[1]) % 8 == 0;
}

// The tokens that a tile should have room for. Routing is unknown here, so this takes it to be even, within three
// standard deviations.
static inline int64_t ffn_tokens_to_expect(const ffn_product *p) {
  if (!p->groups.experts) return p->m;
  const double mean = (double)p->m / p->groups.experts;
  return ffn_max(ffn_min((int64_t)ceil(mean + 3 * sqrt(mean)), p->groups.most_rows), 1);
}

// Tiles of tokens, in the worst case if there are groups.
static inline int64_t ffn_token_tiles(const ffn_product *p, int tile_tokens) {
  return ffn_most_units(p->m, ffn_max(p->groups.experts, 1), tile_tokens);
}
