// The few operations that the portable kernels spell differently for each vendor: NVIDIA's.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gpu/device/macros.cuh"

DEVICE float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

DEVICE uint32_t to_float16_pair(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | (uint32_t)pair.y << 16;
}

DEVICE uint32_t to_bfloat16_pair(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | (uint32_t)pair.y << 16;
}

// One instruction each, accurate to two units in the last place, for normal floats only.
DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
