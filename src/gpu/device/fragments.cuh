// Takes tensor-core sums from registers to the epilogue, by way of shared memory.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx.cuh"

// Writes a warp's 16 × 8 sums, which are weight rows [8·octet, 8·octet + 8) of a tile, to `rows`. The tile's second
// half starts at `half_width`. Interleaved columns are sorted into the two halves. Rows from `count` on are left out.
DEVICE void stage_fragment(float *rows, int pitch, int half_width, bool interleaved, int octet, const float *sums,
                           int count = 16) {
  const int lane = threadIdx.x % WARP;
  UNROLL
  for (int i = 0; i < 2; i++) {
    if (count < 16 && lane / 4 + 8 * i >= count) break;
    float *row = rows + (lane / 4 + 8 * i) * pitch;
    if (interleaved) {
      row[4 * octet + lane % 4] = sums[2 * i];
      row[half_width + 4 * octet + lane % 4] = sums[2 * i + 1];
    } else {
      *(float2 *)(row + 8 * octet + lane % 4 * 2) = {sums[2 * i], sums[2 * i + 1]};
    }
  }
}
