// Devices and memory on NVIDIA GPUs.
#include <pthread.h>
#include <stdio.h>

#include "core/error.h"
#include "gpu/runtime/cuda/driver.h"
#include "gpu/runtime/cuda/runtime.h"

enum { OLDEST_CAPABILITY = 75 };

static struct {
  cudaError_t error;
  int count;
  int capability[FFN_GPU_MAX_DEVICES];
  ffn_gpu_facts facts[FFN_GPU_MAX_DEVICES];
} machine;
static pthread_once_t surveyed = PTHREAD_ONCE_INIT;

static int attribute(int device, enum cudaDeviceAttr which) {
  int value = 0;
  if (cudaDeviceGetAttribute(&value, which, device)) cudaGetLastError();
  return value;
}

static void survey(void) {
  machine.error = cudaGetDeviceCount(&machine.count);
  machine.count = (int)ffn_min(machine.count, FFN_GPU_MAX_DEVICES);
  for (int i = 0; i < machine.count && !machine.error; i++) {
    struct cudaDeviceProp properties;
    machine.error = cudaGetDeviceProperties(&properties, i);
    if (machine.error) break;
    const int capability = machine.capability[i] = properties.major * 10 + properties.minor;
    ffn_gpu_facts *facts = &machine.facts[i];
    // sm_90a's instructions exist on no later chip.
    facts->tier = capability == 90 && FFN_HOPPER ? FFN_TIER_SM90 : capability >= 80 ? FFN_TIER_SM80 : FFN_TIER_PORTABLE;
    facts->multiprocessors = properties.multiProcessorCount;
    facts->shared_bytes = (int)properties.sharedMemPerBlockOptin;
    facts->clock_mhz = attribute(i, cudaDevAttrClockRate) / 1000;
    const double transfers_per_us = 2 * attribute(i, cudaDevAttrMemoryClockRate) / 1000.0;
    facts->memory_bytes_per_us = transfers_per_us * properties.memoryBusWidth / 8;
    facts->reads_host_memory = properties.pageableMemoryAccessUsesHostPageTables;
    facts->has_memory_pools = properties.memoryPoolsSupported;
    snprintf(facts->name, sizeof facts->name, "%.127s", properties.name);
  }
  if (!machine.error && !ffn_load_driver()) machine.error = cudaErrorInsufficientDriver;
}

ffn_status ffn_gpu_find(int index) {
  pthread_once(&surveyed, survey);
  if (machine.error == cudaErrorInsufficientDriver)
    return ffn_fail(FFN_NO_DEVICE, "GPU %d is not available: no NVIDIA driver for CUDA %d is installed", index,
                    CUDART_VERSION / 1000);
  if (machine.error)
    return ffn_fail(FFN_NO_DEVICE, "GPU %d is not available: %s", index, cudaGetErrorString(machine.error));
  if (index < 0 || index >= machine.count)
    return ffn_fail(FFN_NO_DEVICE, "context.device_index: expected 0 to %d, got %d", machine.count - 1, index);
  if (machine.capability[index] < OLDEST_CAPABILITY)
    return ffn_fail(FFN_NO_DEVICE, "GPU %d is not available: expected compute capability 7.5 or later, got %d.%d",
                    index, machine.capability[index] / 10, machine.capability[index] % 10);
  if (machine.capability[index] < FFN_OLDEST_BUILT)
    return ffn_fail(FFN_NO_DEVICE, "GPU %d is not available: this ffnkit was built %s; rebuild it with CUDAARCHS=%d",
                    index, ffn_build_description(), machine.capability[index]);
  return FFN_OK;
}

const ffn_gpu_facts *ffn_gpu_facts_of(const ffn_context *context) { return &machine.facts[context->device_index]; }

ffn_status ffn_cuda_check(cudaError_t error, const char *action) {
  if (error == cudaSuccess) return FFN_OK;
  cudaGetLastError();
  return ffn_fail(error == cudaErrorMemoryAllocation ? FFN_OUT_OF_MEMORY : FFN_DEVICE_ERROR, "could not %s: %s", action,
                  cudaGetErrorString(error));
}

ffn_status ffn_gpu_allocate(const ffn_context *context, size_t bytes, void **memory) {
  const bool pooled = ffn_gpu_facts_of(context)->has_memory_pools;
  return ffn_cuda_check(pooled ? cudaMallocAsync(memory, bytes, context->stream) : cudaMalloc(memory, bytes),
                        "allocate a workspace");
}

void ffn_gpu_release(const ffn_context *context, void *memory) {
  if (ffn_gpu_facts_of(context)->has_memory_pools) {
    if (cudaFreeAsync(memory, context->stream)) cudaGetLastError();
  } else if (cudaStreamSynchronize(context->stream) || cudaFree(memory)) {
    cudaGetLastError();
  }
}

ffn_status ffn_gpu_locate(const void *address, ffn_gpu_place *place) {
  struct cudaPointerAttributes attributes;
  const ffn_status status = ffn_cuda_check(cudaPointerGetAttributes(&attributes, address), "look up a pointer");
  if (status) return status;
  *place = attributes.devicePointer                  ? FFN_REACHABLE
           : attributes.type == cudaMemoryTypeDevice ? FFN_ON_ANOTHER_GPU
                                                     : FFN_ON_HOST;
  return FFN_OK;
}

bool ffn_gpu_is_capturing(const ffn_context *context) {
  enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  return cudaStreamIsCapturing(context->stream, &capture) == cudaSuccess && capture;
}
