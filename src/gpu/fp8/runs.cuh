// Rounds runs of values to E4M3. Both x and the hidden layer pass through here, so they round alike.
#pragma once

#include <float.h>

#include "core/e4m3_rows.h"
#include "gpu/device/ptx_fp8.cuh"

// A lane's share of a run, in any order of columns.
template <int COUNT>
struct narrow_share {
  uint16_t pairs[COUNT / 2];
  float scale;
};

// Called by a whole warp, in which each FFN_E4M3_RUN / COUNT neighbouring lanes hold a run.
//
// The scale is never so small that its reciprocal overflows, so zeros stay zeros. An infinity makes the reciprocal
// zero, and so becomes NaN.
template <int COUNT>
DEVICE narrow_share<COUNT> narrow_run(const float (&values)[COUNT]) {
  constexpr float LARGEST_CODE = 448;
  float largest = 0;
  UNROLL
  for (int i = 0; i < COUNT; i++) largest = fmaxf(largest, fabsf(values[i]));
  UNROLL
  for (int distance = 1; distance < FFN_E4M3_RUN / COUNT; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, distance));

  narrow_share<COUNT> share;
  share.scale = fmaxf(largest * (1 / LARGEST_CODE), FLT_MIN);
  const float factor = fast_reciprocal(share.scale);
  UNROLL
  for (int i = 0; i < COUNT; i += 2) share.pairs[i / 2] = to_e4m3_pair(values[i] * factor, values[i + 1] * factor);
  return share;
}

DEVICE float *scale_of_run(const ffn_e4m3_rows &rows, int64_t row, int64_t run) {
  return rows.scales + run * rows.scale_stride + row;
}

// For lanes that hold neighbouring columns, from `column` on.
DEVICE void store_share(const ffn_e4m3_rows &rows, int64_t row, uint32_t column, const narrow_share<8> &share) {
  const auto word = [&](int i) { return share.pairs[2 * i] | (uint32_t)share.pairs[2 * i + 1] << 16; };
  *(uint2 *)(rows.codes + row * rows.code_stride + column) = {word(0), word(1)};
  if (column % FFN_E4M3_RUN == 0) *scale_of_run(rows, row, column / FFN_E4M3_RUN) = share.scale;
}
