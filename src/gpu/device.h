// Facts about each GPU, found once, and the thread's current device.
#pragma once

#include <cuda_runtime_api.h>

#include "core/common.h"

enum { FFN_GPU_MAX_DEVICES = 64 };

typedef struct {
  ffn_tier tier;
  int multiprocessors;
  int shared_bytes;        // the most that one block can have
  bool reads_host_memory;  // any, as on Grace Hopper
  char name[128];
} ffn_gpu_facts;

// Succeeds if the GPU is there, after which ffn_gpu_facts_of may be called for it.
ffn_status ffn_gpu_find(int index);
const ffn_gpu_facts *ffn_gpu_facts_of(const ffn_context *context);

ffn_status ffn_gpu_enter(const ffn_context *context, void **previous);
void ffn_gpu_leave(void *previous);

// Turns a CUDA result into a status, with `action` in the message, and leaves no error pending.
ffn_status ffn_gpu_check(cudaError_t error, const char *action);

// A function of the driver, which the library does not link against. NULL if it is missing.
typedef void (*ffn_driver_function)(void);
ffn_driver_function ffn_gpu_driver_function(const char *name);
