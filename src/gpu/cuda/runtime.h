// What only NVIDIA's runtime and driver offer.
#pragma once

#include <cuda_runtime_api.h>

#include "gpu/launch.h"

// Turns a CUDA result into a status, with `action` in the message, and leaves no error pending.
ffn_status ffn_cuda_check(cudaError_t error, const char *action);

// A function of the driver, which the library does not link against. NULL if it is missing.
typedef void (*ffn_driver_function)(void);
ffn_driver_function ffn_cuda_driver_function(const char *name);

// How many of a launch's clusters the GPU runs at once.
int ffn_cuda_resident_clusters(const ffn_context *context, const ffn_gpu_launch *launch);
