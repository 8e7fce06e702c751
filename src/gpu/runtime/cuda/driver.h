// The functions of NVIDIA's driver that the runtime has no equal of. The library does not link against the driver.
#pragma once

#include <cudaTypedefs.h>
#include <stdbool.h>

// Each with the CUDA version of its signature.
#define FFN_DRIVER_FUNCTIONS(X)       \
  X(cuCtxGetCurrent, 4000)            \
  X(cuCtxSetCurrent, 4000)            \
  X(cuCtxGetDevice, 2000)             \
  X(cuCtxGetId, 12000)                \
  X(cuStreamGetCtx, 9020)             \
  X(cuDevicePrimaryCtxGetState, 7000) \
  X(cuDevicePrimaryCtxRetain, 7000)   \
  X(cuTensorMapEncodeTiled, 12000)

#define FFN_DECLARE_DRIVER_FUNCTION(name, version) PFN_##name##_v##version name;
typedef struct {
  FFN_DRIVER_FUNCTIONS(FFN_DECLARE_DRIVER_FUNCTION)
  PFN_cuCtxGetDevResource_v12040 cuCtxGetDevResource;  // NULL in a driver that has no green contexts
} ffn_driver_functions;

extern ffn_driver_functions ffn_driver;

// Fills in ffn_driver. False if the driver is too old.
bool ffn_load_driver(void);
