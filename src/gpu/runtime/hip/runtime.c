// Devices, memory and launches on AMD GPUs, which run the portable tier.
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdio.h>

#include "core/backend.h"
#include "core/error.h"
#include "gpu/runtime/launch.h"

static struct {
  hipError_t error;
  int count;
  ffn_gpu_facts facts[FFN_GPU_MAX_DEVICES];
} machine;
static pthread_once_t surveyed = PTHREAD_ONCE_INIT;

// Leaves no error pending.
static bool failed(hipError_t error) {
  if (error) hipGetLastError();
  return error;
}

static ffn_status check(hipError_t error, const char *action) {
  if (!failed(error)) return FFN_OK;
  return ffn_fail(error == hipErrorOutOfMemory ? FFN_OUT_OF_MEMORY : FFN_DEVICE_ERROR, "could not %s: %s", action,
                  hipGetErrorString(error));
}

static void survey(void) {
  machine.error = hipGetDeviceCount(&machine.count);
  machine.count = (int)ffn_min(machine.count, FFN_GPU_MAX_DEVICES);
  for (int i = 0; i < machine.count && !machine.error; i++) {
    hipDeviceProp_t properties;
    machine.error = hipGetDeviceProperties(&properties, i);
    if (machine.error) break;
    ffn_gpu_facts *facts = &machine.facts[i];
    facts->tier = FFN_TIER_PORTABLE;
    facts->multiprocessors = properties.multiProcessorCount;
    facts->shared_bytes = (int)properties.sharedMemPerBlock;
    facts->reads_host_memory = properties.pageableMemoryAccess;
    int pools = 0;
    facts->has_memory_pools =
        !failed(hipDeviceGetAttribute(&pools, hipDeviceAttributeMemoryPoolsSupported, i)) && pools;
    snprintf(facts->name, sizeof facts->name, "%.127s", properties.name);
  }
}

ffn_status ffn_gpu_find(int index) {
  pthread_once(&surveyed, survey);
  if (failed(machine.error))
    return ffn_fail(FFN_NO_DEVICE, "GPU %d is not available: this ffnkit is for AMD GPUs, and HIP reports %s", index,
                    hipGetErrorString(machine.error));
  if (index < 0 || index >= machine.count)
    return ffn_fail(FFN_NO_DEVICE, "context.device_index: expected 0 to %d, got %d", machine.count - 1, index);
  return FFN_OK;
}

const ffn_gpu_facts *ffn_gpu_facts_of(const ffn_context *context) { return &machine.facts[context->device_index]; }

// A device to go back to is remembered by the address of its facts.
ffn_status ffn_gpu_enter(const ffn_context *context, void **previous) {
  int index = 0;
  const ffn_status status = check(hipGetDevice(&index), "find the current GPU");
  if (status || index == context->device_index) return status;
  if (index < machine.count) *previous = &machine.facts[index];
  return check(hipSetDevice(context->device_index), "select the GPU");
}

void ffn_gpu_leave(void *previous) {
  if (previous) failed(hipSetDevice((int)((ffn_gpu_facts *)previous - machine.facts)));
}

ffn_status ffn_gpu_allocate(const ffn_context *context, size_t bytes, void **memory) {
  const bool pooled = ffn_gpu_facts_of(context)->has_memory_pools;
  return check(pooled ? hipMallocAsync(memory, bytes, context->stream) : hipMalloc(memory, bytes),
               "allocate a workspace");
}

void ffn_gpu_release(const ffn_context *context, void *memory) {
  if (ffn_gpu_facts_of(context)->has_memory_pools)
    failed(hipFreeAsync(memory, context->stream));
  else if (!failed(hipStreamSynchronize(context->stream)))
    failed(hipFree(memory));
}

int ffn_gpu_multiprocessors(const ffn_context *context) { return ffn_gpu_facts_of(context)->multiprocessors; }

// Before ROCm 6, looking up ordinary host memory is an error. HIP does not say whether a peer's memory is reachable.
ffn_status ffn_gpu_locate(const void *address, ffn_gpu_place *place) {
  hipPointerAttribute_t attributes = {0};
  const hipError_t error = hipPointerGetAttributes(&attributes, address);
  *place = failed(error) || !attributes.devicePointer ? FFN_ON_HOST : FFN_REACHABLE;
  return error == hipErrorInvalidValue ? FFN_OK : check(error, "look up a pointer");
}

bool ffn_gpu_is_capturing(const ffn_context *context) {
  hipStreamCaptureStatus capture = hipStreamCaptureStatusNone;
  return !failed(hipStreamIsCapturing(context->stream, &capture)) && capture;
}

ffn_status ffn_gpu_start(const ffn_context *context, const ffn_gpu_launch *launch, const void *const *arguments) {
  ffn_report_kernel(context, launch->name);
  if (launch->blocks > UINT32_MAX / launch->threads)
    return ffn_fail(FFN_UNSUPPORTED, "%s would need 2^32 threads, which HIP cannot launch; split the batch",
                    launch->name);
  const dim3 blocks = {(uint32_t)launch->blocks, 1, 1}, threads = {(uint32_t)launch->threads, 1, 1};
  return check(hipLaunchKernel(launch->kernel, blocks, threads, (void **)arguments, (size_t)launch->shared_bytes,
                               context->stream),
               "launch a kernel");
}

int ffn_gpu_largest_cluster(const ffn_context *context, const void *kernel) {
  (void)context, (void)kernel;
  return 1;
}

int ffn_gpu_resident_blocks(const ffn_context *context, const ffn_gpu_launch *launch) {
  int each = 0;
  failed(hipOccupancyMaxActiveBlocksPerMultiprocessor(&each, launch->kernel, launch->threads,
                                                      (size_t)launch->shared_bytes));
  return (int)ffn_max(each, 1) * ffn_gpu_facts_of(context)->multiprocessors;
}
