// Takes tensor-core sums from registers to the epilogue, by way of shared memory.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx.cuh"

// Writes a warp's 16 × 8 sums, which are weight rows [8·octet, 8·octet + 8) of a tile, to `rows`. The tile's second
// half starts at `half_width`. Interleaved columns are sorted into the two halves.
DEVICE void stage_fragment(float *rows, int pitch, int half_width, bool interleaved, int octet, const float *sums) {
  const int lane = threadIdx.x % WARP;
  UNROLL
  for (int i = 0; i < 2; i++) {
    float *row = rows + (lane / 4 + 8 * i) * pitch;
    if (interleaved) {
      row[4 * octet + lane % 4] = sums[2 * i];
      row[half_width + 4 * octet + lane % 4] = sums[2 * i + 1];
    } else {
      *(float2 *)(row + 8 * octet + lane % 4 * 2) = {sums[2 * i], sums[2 * i + 1]};
    }
  }
}
