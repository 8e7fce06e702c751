// One file for each type, so that they compile side by side.
#include "gpu/kernels/wgmma.cuh"

const void *ffn_wgmma_kernel_bfloat16(int width) { return wgmma_instance<FFN_BFLOAT16>(width); }
