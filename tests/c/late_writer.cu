#include "common.h"
#include "harness/gpu_runtime.h"
#include "tests/c/late_writer.h"

static __global__ void copy_late(char *to, const char *from, size_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const long long start = clock64(); clock64() - start < 4000000;) continue;  // about 2 ms
  for (size_t i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}

void queue_late_copy(void *stream, char *to, const char *from, size_t bytes) {
  copy_late<<<1, 256, 0, (cudaStream_t)stream>>>(to, from, bytes);
}

static __global__ void copy_at_once(char *to, const char *from) { *to = *from; }

void queue_hasty_copy(void *stream, char *to, const char *from) {
#ifdef __HIP__
  copy_at_once<<<1, 1, 0, (cudaStream_t)stream>>>(to, from);
#else
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {1, 1, 0, (cudaStream_t)stream, &overlap, 1};
  cudaLaunchKernelEx(&config, copy_at_once, to, from);
#endif
}
