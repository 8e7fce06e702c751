#pragma once

#include "gpu/runtime/device.h"

typedef struct {
  const char *name;
  const void *kernel;
  int64_t blocks;
  int threads, shared_bytes;
  int static_shared_bytes;  // at least what the kernel declares itself, if it also takes shared_bytes
  int cluster;              // blocks in a cluster; 0 or 1 for none
  // The kernel calls wait_for_earlier_kernels() itself, so on the sm90 tier it may start before they have ended.
  bool overlaps;
} ffn_gpu_launch;

// `arguments` points at each of the kernel's parameters.
ffn_status ffn_gpu_start(const ffn_context *context, const ffn_gpu_launch *launch, const void *const *arguments);

// How many of a launch's blocks the GPU runs at once.
int ffn_gpu_resident_blocks(const ffn_context *context, const ffn_gpu_launch *launch);
