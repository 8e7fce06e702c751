#include "gpu/runtime/cuda/driver.h"

#include <cuda_runtime_api.h>

ffn_driver_functions ffn_driver;

typedef void any_function(void);

static any_function *find(const char *name, unsigned version) {
  union {
    void *address;
    any_function *function;
  } found = {NULL};
  enum cudaDriverEntryPointQueryResult result = cudaDriverEntryPointSuccess;
  if (cudaGetDriverEntryPointByVersion(name, &found.address, version, cudaEnableLegacyStream, &result))
    cudaGetLastError();
  return found.function;
}

bool ffn_load_driver(void) {
  bool complete = true;
#define LOAD(name, version)                                      \
  ffn_driver.name = (PFN_##name##_v##version)find(#name, 12000); \
  complete = complete && ffn_driver.name;
  FFN_DRIVER_FUNCTIONS(LOAD)
  ffn_driver.cuCtxGetDevResource = (PFN_cuCtxGetDevResource_v12040)find("cuCtxGetDevResource", 12040);
  return complete;
}
