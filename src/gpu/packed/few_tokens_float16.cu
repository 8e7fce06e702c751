// One file for each main loop and type, so that they compile side by side.
#include "gpu/packed/few_tokens.cuh"

const void *ffn_few_tokens_kernel_float16(int tokens) { return few_tokens_instance<FFN_FLOAT16>(tokens); }
