// Names, and what is present.
#include <string.h>

#include "api/call.h"

const char *ffn_version(void) { return FFN_VERSION; }

const char *ffn_build_description(void) { return FFN_BUILD_DESCRIPTION; }

const char *ffn_status_name(ffn_status status) {
  switch (status) {
    case FFN_OK: return "ok";
    case FFN_INVALID_ARGUMENT: return "invalid argument";
    case FFN_UNSUPPORTED: return "unsupported";
    case FFN_WORKSPACE_TOO_SMALL: return "workspace too small";
    case FFN_OUT_OF_MEMORY: return "out of memory";
    case FFN_NO_DEVICE: return "no device";
    case FFN_DEVICE_ERROR: return "device error";
  }
  return "unknown status";
}

const char *ffn_kernel_name(int32_t index, ffn_tier *tier) {
  ffn_tier ignored = 0;
  if (!tier) tier = &ignored;
  if (index < 0) return NULL;
  int cpu_kernels = 0;
  while (ffn_cpu_backend.kernel_name(cpu_kernels, &ignored)) cpu_kernels++;
  return index < cpu_kernels ? ffn_cpu_backend.kernel_name(index, tier)
                             : ffn_gpu_backend.kernel_name(index - cpu_kernels, tier);
}

ffn_status ffn_describe_device(const ffn_context *context, ffn_device_info *info) {
  ffn_call call;
  ffn_device_info copy;
  ffn_call_open(&call, context, NULL, NULL);
  ffn_call_read(&call, "info", info, &copy, sizeof copy, FFN_SIZE_THROUGH(ffn_device_info, name));
  if (call.status) return call.status;
  copy.tier = call.context.max_tier;
  call.status = call.backend->describe(&call.context, &copy);
  if (!call.status) memcpy(info, &copy, copy.size < sizeof copy ? copy.size : sizeof copy);
  return call.status;
}
