// Which CUDA context a call runs in, and how much of the GPU that has.
//
// Contexts are switched through the driver. cudaSetDevice would leave its mark on the thread, and going back with it
// would create a context on a GPU that nobody uses.
#include <stdatomic.h>

#include "core/error.h"
#include "gpu/runtime/cuda/driver.h"
#include "gpu/runtime/cuda/runtime.h"

enum { KEPT_PARTITIONS = 8 };

static _Thread_local ffn_cuda_partition *entered;

ffn_cuda_partition *ffn_cuda_entered_partition(void) { return entered; }

int ffn_gpu_multiprocessors(const ffn_context *context) {
  (void)context;
  return entered->multiprocessors;
}

static ffn_status check(CUresult result, const char *action) {
  return ffn_cuda_check((cudaError_t)result, action);  // the two number their errors alike
}

static bool is_current_gpu(int index) {
  CUdevice device = -1;
  return ffn_driver.cuCtxGetDevice(&device) == CUDA_SUCCESS && device == index;
}

// Like the runtime, this holds on to it until the process ends or resets the GPU.
static CUresult enter_primary_context(int index) {
  static _Atomic(CUcontext) retained[FFN_GPU_MAX_DEVICES];
  CUcontext primary = retained[index];
  unsigned flags = 0;
  int active = 0;
  CUresult result = ffn_driver.cuDevicePrimaryCtxGetState(index, &flags, &active);
  if (!result && !(primary && active)) result = ffn_driver.cuDevicePrimaryCtxRetain(&primary, index);
  if (result) return result;
  retained[index] = primary;
  return ffn_driver.cuCtxSetCurrent(primary);
}

// A stream that was created belongs to a context. The default ones belong to whichever is current.
static ffn_status enter_context_of_stream(const ffn_context *context, CUcontext current) {
  const int index = context->device_index;
  CUstream stream = context->stream;
  if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
    return is_current_gpu(index) ? FFN_OK : check(enter_primary_context(index), "select the GPU");

  CUcontext owner = NULL;
  CUresult result = ffn_driver.cuStreamGetCtx(stream, &owner);
  if (!result && owner != current) result = ffn_driver.cuCtxSetCurrent(owner);
  if (result) return check(result, "select the stream's context");
  if (is_current_gpu(index)) return FFN_OK;
  return ffn_fail(FFN_INVALID_ARGUMENT, "context.stream: expected a stream of GPU %d, got another GPU's", index);
}

static int count_multiprocessors(const ffn_context *context) {
  CUcontext current = NULL;
  CUdevResource resource = {0};
  const bool known = ffn_driver.cuCtxGetDevResource && !ffn_driver.cuCtxGetCurrent(&current) &&
                     !ffn_driver.cuCtxGetDevResource(current, &resource, CU_DEV_RESOURCE_TYPE_SM);
  return known ? (int)resource.sm.smCount : ffn_gpu_facts_of(context)->multiprocessors;
}

// By id, because a context's address may be used again for one of another size.
static ffn_status find_partition(const ffn_context *context) {
  static _Thread_local ffn_cuda_partition recent[KEPT_PARTITIONS];
  static _Thread_local int newest;
  unsigned long long id = 0;
  const ffn_status status = check(ffn_driver.cuCtxGetId(NULL, &id), "identify the CUDA context");
  if (status) return status;
  for (entered = recent; entered < recent + KEPT_PARTITIONS; entered++)
    if (entered->id == id && entered->multiprocessors) return FFN_OK;
  newest = (newest + 1) % KEPT_PARTITIONS;
  entered = &recent[newest];
  *entered = (ffn_cuda_partition){.id = id, .multiprocessors = count_multiprocessors(context)};
  return FFN_OK;
}

ffn_status ffn_gpu_enter(const ffn_context *context, void **previous) {
  CUcontext current = NULL;
  ffn_driver.cuCtxGetCurrent(&current);
  *previous = current;
  ffn_status status = enter_context_of_stream(context, current);
  if (!status) status = find_partition(context);
  if (status) ffn_gpu_leave(current);
  return status;
}

void ffn_gpu_leave(void *previous) {
  CUcontext current = NULL;
  ffn_driver.cuCtxGetCurrent(&current);
  if (current != previous) ffn_driver.cuCtxSetCurrent(previous);
  entered = NULL;
}
