#pragma once

#include "gpu/runtime/device.h"

typedef struct {
  const char *name;
  const void *kernel;
  int64_t blocks;
  int threads, shared_bytes;
  int static_shared_bytes;  // at least what the kernel declares itself, if it also takes shared_bytes
  int most_shared_percent;  // of the most that a multiprocessor can take from its L1 cache, on NVIDIA; 0 for any
  int cluster;              // blocks in a cluster; 0 or 1 for none
  int layers;               // copies of those blocks along y, on NVIDIA; 0 or 1 for no more
  // The kernel calls wait_for_earlier_kernels() itself, so on the sm90 tier it may start before they have ended.
  bool overlaps;
} ffn_gpu_launch;

// `arguments` points at each of the kernel's parameters.
ffn_status ffn_gpu_start(const ffn_context *context, const ffn_gpu_launch *launch, const void *const *arguments);

// How many of a launch's blocks the GPU runs at once.
int ffn_gpu_resident_blocks(const ffn_context *context, const ffn_gpu_launch *launch);

// The most blocks of a cluster, as a power of two, even if each fills a multiprocessor. A part of a GPU may allow fewer
// than the whole. `kernel` is any that takes clusters and declares no shared memory of its own.
int ffn_gpu_largest_cluster(const ffn_context *context, const void *kernel);

// Small blocks that start early would crowd onto the few multiprocessors that the kernel before leaves free. With this
// much shared memory, none of those has room for more than its share.
static inline int ffn_gpu_spreading_bytes(const ffn_context *context, int64_t blocks) {
  enum { MOST_SHARE = 8 };
  const int64_t share = ffn_ceil_div(blocks, ffn_gpu_multiprocessors(context));
  if (context->max_tier != FFN_TIER_SM90 || share > MOST_SHARE) return 0;
  return (int)(ffn_gpu_facts_of(context)->shared_bytes / (share + 1));
}
