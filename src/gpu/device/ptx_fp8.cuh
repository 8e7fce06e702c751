// The instructions for E4M3 on sm_90a, each wrapped once.
#pragma once

#include "gpu/device/ptx_wgmma.cuh"

// The nearest codes, with the first in the low byte. Infinity becomes 448, and NaN stays NaN.
DEVICE uint16_t to_e4m3_pair(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// sums[64 × 128] = a[64 × 32] · b[128 × 32]ᵀ, plus the old sums if `accumulate`; laid out as in wgmma(). The sums keep
// only 14 bits of the largest term, so they must soon be added to float32 totals.
DEVICE void wgmma_e4m3(float (&sums)[64], uint64_t a, uint64_t b, int accumulate) {
  // clang-format off
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %2, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
               "{%3, %4, %5, %6" WGMMA_SUMS_128(WGMMA_NAME) "}, %0, %1, keep, 1, 1; }"
               : "+l"(a), "+l"(b), "+r"(accumulate) WGMMA_OPERAND(3, 4, 5, 6) WGMMA_SUMS_128(WGMMA_OPERAND));
  // clang-format on
}
