#include "core/backend.h"
#include "gpu/runtime/cuda/runtime.h"

// The limit is always raised to the same value, so threads that launch one kernel in different shapes do not race.
static cudaError_t configure(const ffn_context *context, const ffn_gpu_launch *launch, cudaLaunchConfig_t *config,
                             cudaLaunchAttribute attributes[2]) {
  *config = (cudaLaunchConfig_t){.gridDim = {(unsigned)launch->blocks, (unsigned)ffn_max(launch->layers, 1), 1},
                                 .blockDim = {(unsigned)launch->threads, 1, 1},
                                 .dynamicSmemBytes = (size_t)launch->shared_bytes,
                                 .stream = context->stream,
                                 .attrs = attributes};
  if (launch->cluster > 1)
    attributes[config->numAttrs++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                                           .val.clusterDim = {(unsigned)launch->cluster, 1, 1}};
  if (launch->overlaps && context->max_tier == FFN_TIER_SM90)
    attributes[config->numAttrs++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                                           .val.programmaticStreamSerializationAllowed = 1};
  if (launch->shared_bytes == 0) return cudaSuccess;
  if (launch->most_shared_percent) {
    const cudaError_t error = cudaFuncSetAttribute(launch->kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                                   launch->most_shared_percent);
    if (error) return error;
  }
  return cudaFuncSetAttribute(launch->kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              ffn_gpu_facts_of(context)->shared_bytes - launch->static_shared_bytes);
}

ffn_status ffn_gpu_start(const ffn_context *context, const ffn_gpu_launch *launch, const void *const *arguments) {
  cudaLaunchConfig_t config;
  cudaLaunchAttribute attributes[2];
  ffn_report_kernel(context, launch->name);
  cudaError_t error =
      launch->blocks > INT32_MAX ? cudaErrorInvalidConfiguration : configure(context, launch, &config, attributes);
  if (!error) error = cudaLaunchKernelExC(&config, launch->kernel, (void **)arguments);
  return ffn_cuda_check(error, "launch a kernel");
}

int ffn_cuda_resident_clusters(const ffn_context *context, const ffn_gpu_launch *launch) {
  cudaLaunchConfig_t config;
  cudaLaunchAttribute attributes[2];
  int clusters = 0;
  if (configure(context, launch, &config, attributes) ||
      cudaOccupancyMaxActiveClusters(&clusters, launch->kernel, &config))
    cudaGetLastError();
  return clusters;
}

int ffn_gpu_largest_cluster(const ffn_context *context, const void *kernel) {
  if (context->max_tier != FFN_TIER_SM90) return 1;
  int *largest = &ffn_cuda_entered_partition()->largest_cluster;
  if (*largest) return *largest;
  ffn_gpu_launch launch = {.kernel = kernel, .threads = 32, .shared_bytes = ffn_gpu_facts_of(context)->shared_bytes};
  for (*largest = FFN_MAX_CLUSTER; *largest > 1; *largest /= 2) {
    launch.blocks = launch.cluster = *largest;
    if (ffn_cuda_resident_clusters(context, &launch) > 0) break;
  }
  return *largest;
}

int ffn_gpu_resident_blocks(const ffn_context *context, const ffn_gpu_launch *launch) {
  cudaLaunchConfig_t config;
  cudaLaunchAttribute attributes[2];
  int each = 0;
  if (configure(context, launch, &config, attributes) ||
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, launch->kernel, launch->threads,
                                                    (size_t)launch->shared_bytes))
    cudaGetLastError();
  return (int)ffn_max(each, 1) * ffn_gpu_multiprocessors(context);
}
