// The GPU back end of a build without one.
#include "core/backend.h"
#include "core/error.h"

static ffn_status resolve(ffn_context *context) {
  return ffn_fail(FFN_NO_DEVICE,
                  "GPU %d is not available: this ffnkit was built without CUDA; rebuild it with nvcc on PATH, or with "
                  "FFN_HIP for AMD",
                  context->device_index);
}

static const char *kernel_name(int index, ffn_tier *tier) {
  (void)index;
  *tier = 0;
  return NULL;
}

const ffn_backend ffn_gpu_backend = {.resolve = resolve, .kernel_name = kernel_name};
