// The kernels around an expert layer's products, as the host sees them.
#pragma once

#include "core/experts.h"

enum {
  FFN_SORT_THREADS = 1024,
  FFN_MIX_THREADS = 128,
  FFN_FEW_ROUTE_THREADS = 64,
  FFN_MANY_ROUTE_THREADS = 256,
  FFN_ROUTE_STATIC_BYTES = 4608
};

FFN_EXTERN_C const void *ffn_sort_kernel(void);            // takes an ffn_sorting
FFN_EXTERN_C const void *ffn_mix_kernel(ffn_dtype dtype);  // takes an ffn_mixing; a thread has 16 bytes of the output

// Takes an ffn_routing, and in shared memory two floats and an index for each expert, and these spare floats.
FFN_EXTERN_C const void *ffn_route_kernel(int threads);
FFN_INLINE int ffn_route_spare_floats(const ffn_routing *job) {
  return (int)ffn_max(job->groups, (job->top_k + 1) / 2);
}

// Takes an ffn_routing without groups and with a top_k of at most 32. A warp has one token.
enum { FFN_ROUTING_WARPS = 4, FFN_MOST_EXPERTS_IN_A_WARP = 512 };
FFN_EXTERN_C const void *ffn_route_by_warps_kernel(int experts);
