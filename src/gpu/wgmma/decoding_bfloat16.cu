// One file for each kind of tile and type, so that they compile side by side.
#include "gpu/wgmma/decoding.cuh"

const void *ffn_decoding_kernel_bfloat16(bool is_long) {
  return (const void *)(is_long ? decoding_kernel<FFN_BFLOAT16, true> : decoding_kernel<FFN_BFLOAT16, false>);
}
