// The few operations that the portable kernels spell differently for each vendor: AMD's. See cuda/arithmetic.cuh.
#pragma once

#include "common.h"

#define __grid_constant__  // clang reads parameters in place without being told

#include "gpu/device/macros.cuh"

DEVICE float from_float16(uint16_t bits) { return (float)__builtin_bit_cast(_Float16, bits); }

DEVICE uint32_t to_float16_pair(float low, float high) {
  return __builtin_bit_cast(uint16_t, (_Float16)low) | (uint32_t) __builtin_bit_cast(uint16_t, (_Float16)high) << 16;
}

// gfx90a has no instruction for this.
DEVICE uint32_t to_bfloat16_pair(float low, float high) { return ffn_to_bfloat16(low) | ffn_to_bfloat16(high) << 16; }

DEVICE float fast_exp2(float value) { return exp2f(value); }
DEVICE float fast_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
