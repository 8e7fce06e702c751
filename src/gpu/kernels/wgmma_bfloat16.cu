// One file for each type, so that they compile side by side.
#include "gpu/kernels/wgmma_tall.cuh"
#include "gpu/kernels/wgmma_wide.cuh"

const void *ffn_wide_kernel_bfloat16(int width) { return wide_instance<FFN_BFLOAT16>(width); }

const void *ffn_tall_kernel_bfloat16(bool weight_transposed, bool grouped) {
  return tall_instance<FFN_BFLOAT16>(weight_transposed, grouped);
}
