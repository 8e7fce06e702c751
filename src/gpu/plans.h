// The host side of each portable kernel: how it is laid out and launched.
#pragma once

#include "core/backend.h"
#include "gpu/group_table.h"

typedef ffn_status ffn_gpu_runner(const ffn_context *context, const char *name, const ffn_product *product);
ffn_gpu_runner ffn_run_portable_dot, ffn_run_portable_tile;

ffn_status ffn_run_act_and_mul(const ffn_context *context, const char *name, const ffn_gating *job);
// Points the product at a copy of its x in the workspace.
ffn_status ffn_run_tidy(const ffn_context *context, const char *name, ffn_product *product, void *workspace);
ffn_status ffn_run_sort(const ffn_context *context, const char *name, const ffn_sorting *job);
ffn_status ffn_run_mix(const ffn_context *context, const char *name, const ffn_mixing *job);
ffn_status ffn_run_route(const ffn_context *context, const char *name, const ffn_routing *job);

ffn_status ffn_run_hadamard(const ffn_context *context, const char *name, const ffn_transform *job, void *workspace);
int64_t ffn_hadamard_workspace_bytes(const ffn_context *context, const ffn_transform *job);
bool ffn_hadamard_needs_sm80(const ffn_context *context, const ffn_transform *job);

// Whether every run of 16-bit elements, `stride` apart, starts on the 16-byte boundary that asynchronous copies need.
static inline bool ffn_runs_aligned(const void *data, int64_t stride) {
  return (uintptr_t)data % 16 == 0 && stride % 8 == 0;
}

// Whether x is in aligned rows that do not overlap, as ffn_run_tidy leaves it.
static inline bool ffn_has_tidy_x(const ffn_product *p) {
  return p->x.column_stride == 1 && ffn_runs_aligned(p->x.data, p->x.row_stride) && p->x.row_stride >= p->k &&
         p->x.row_stride < INT64_C(1) << 30;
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
