// The ring kernel from Ampere on.
#include "gpu/kernels/ring.cuh"

const void *ffn_ring_kernel_sm80(ffn_dtype dtype, int64_t tokens) { return ring_instance<lane_loader>(dtype, tokens); }
