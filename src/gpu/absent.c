// The GPU back end of a build without one.
#include "core/backend.h"
#include "core/error.h"

static ffn_status resolve(ffn_context *context) {
  return ffn_fail(FFN_NO_DEVICE,
                  "GPU %d is not available: this ffnkit was built %s. Rebuild it with CUDA_HOME set to a CUDA toolkit, "
                  "12.8 or later (with pip, add --force-reinstall --no-deps --no-cache-dir), or with FFN_HIP for AMD",
                  context->device_index, ffn_build_description());
}

static const char *kernel_name(int index, ffn_tier *tier) {
  (void)index;
  *tier = 0;
  return NULL;
}

const ffn_backend ffn_gpu_backend = {.resolve = resolve, .kernel_name = kernel_name};
