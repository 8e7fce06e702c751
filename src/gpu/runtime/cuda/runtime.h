// What only NVIDIA's runtime and driver offer.
#pragma once

#include <cuda_runtime_api.h>

#include "gpu/runtime/launch.h"

// Turns a CUDA result into a status, with `action` in the message, and leaves no error pending.
ffn_status ffn_cuda_check(cudaError_t error, const char *action);

enum { FFN_MAX_CLUSTER = 8 };

// The part of a GPU that a CUDA context has: all of it, except in a green context or under MPS.
typedef struct {
  unsigned long long id;
  int multiprocessors;
  int resident_clusters[FFN_MAX_CLUSTER + 1];  // of each size, of blocks that fill a multiprocessor
  int largest_cluster;                         // 0 until it is needed
  bool knows_clusters;                         // the first kernel to need them asks
} ffn_cuda_partition;

// That of this thread's call, between ffn_gpu_enter and ffn_gpu_leave.
ffn_cuda_partition *ffn_cuda_entered_partition(void);

// How many of a launch's clusters the GPU runs at once.
int ffn_cuda_resident_clusters(const ffn_context *context, const ffn_gpu_launch *launch);
