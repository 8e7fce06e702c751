// One file for each kind of tile and type, so that they compile side by side.
#include "gpu/wgmma/tall.cuh"

const void *ffn_tall_kernel_float16(bool weight_transposed, bool grouped) {
  return tall_instance<FFN_FLOAT16>(weight_transposed, grouped);
}
