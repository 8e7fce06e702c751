// One file for each kind of tile and type, so that they compile side by side.
#include "gpu/wgmma/decoding.cuh"

const void *ffn_decoding_kernel_bfloat16(void) { return (const void *)decoding_kernel<FFN_BFLOAT16>; }
