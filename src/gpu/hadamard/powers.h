// The Hadamard kernel for powers of two, as the host sees it.
#pragma once

#include "core/transform.h"

enum { FFN_FEWEST_POWER_BITS = 5, FFN_MOST_POWER_BITS = 14 };

// For runs of 2^bits elements. Four lanes have a span, and a block has a tile.
FFN_CONSTEXPR int ffn_power_span_bits(int bits) { return bits <= 12 ? 8 : 9; }
FFN_CONSTEXPR int ffn_power_span(int bits) { return 1 << ffn_power_span_bits(bits); }
FFN_CONSTEXPR int ffn_power_tile(int bits) { return 1 << (bits < 12 ? 12 : bits); }
FFN_CONSTEXPR int ffn_power_threads(int bits) { return 4 * ffn_power_tile(bits) / ffn_power_span(bits); }

// Floats of shared memory for a span. The padding puts neighbouring spans in different banks.
FFN_CONSTEXPR int ffn_power_pitch(int bits) { return ffn_power_span(bits) + 4; }

// It takes an ffn_transform, and the bits that number the runs of a row.
FFN_EXTERN_C const void *ffn_hadamard_power_kernel(ffn_dtype dtype, int bits);
