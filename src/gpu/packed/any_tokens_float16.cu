// One file for each main loop and type, so that they compile side by side.
#include "gpu/packed/any_tokens.cuh"

const void *ffn_any_tokens_kernel_float16(void) { return (const void *)packed_kernel<any_tokens_loop<FFN_FLOAT16>>; }
