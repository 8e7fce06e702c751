// One file for each kind of tile and type, so that they compile side by side.
#include "gpu/wgmma/wide.cuh"

const void *ffn_wide_kernel_bfloat16(int width) { return wide_instance<FFN_BFLOAT16>(width); }
