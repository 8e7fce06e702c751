// The Hadamard kernel for powers of two, as the host sees it.
#pragma once

#include "core/transform.h"

enum { FFN_FEWEST_POWER_BITS = 5, FFN_MOST_POWER_BITS = 14 };

// Four lanes have a span. With longer ones, too few warps would share a multiprocessor to keep memory busy.
enum {
  FFN_POWER_SPAN_BITS = 8,
  FFN_POWER_SPAN = 1 << FFN_POWER_SPAN_BITS,
  FFN_POWER_PITCH = FFN_POWER_SPAN + 4,  // floats of shared memory, which puts neighbouring spans in different banks
};

// A block has a tile. These are for runs of 2^bits elements.
FFN_CONSTEXPR int ffn_power_tile(int bits) { return 1 << (bits < 12 ? 12 : bits); }
FFN_CONSTEXPR int ffn_power_threads(int bits) { return 4 * ffn_power_tile(bits) / FFN_POWER_SPAN; }

// It takes an ffn_transform, and the bits that number the runs of a row.
FFN_EXTERN_C const void *ffn_hadamard_power_kernel(ffn_dtype dtype, int bits);
