// One file for each type, so that they compile side by side.
#include "gpu/kernels/wgmma.cuh"

const void *ffn_wgmma_kernel_float16(int width) { return wgmma_instance<FFN_FLOAT16>(width); }
