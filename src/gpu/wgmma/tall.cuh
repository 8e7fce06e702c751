// Tall tiles of the wgmma kernel: the weights take the instruction's side of 64, and the tokens the side that varies.
// So a tile has any multiple of 8 tokens, decided when it starts, which suits experts and awkward batches.
//
// Each of up to two warpgroups takes 64 rows of each half. A warp holds the sums of 16 of those, for every token.
#pragma once

#include "gpu/wgmma/kernel.cuh"
#include "gpu/wgmma/tall_output.cuh"

template <ffn_dtype DTYPE, bool WEIGHT_TRANSPOSED>
struct tall_consumer {
  static constexpr int WARPGROUPS = 2;
  static constexpr ffn_dtype TYPE = DTYPE;
  static constexpr bool IS_TALL = true;

  DEVICE int width(const ffn_wgmma_plan &plan) { return 2 * plan.warpgroups * FFN_WGMMA_ROWS; }

  template <bool GROUPED>
  DEVICE void run(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory &memory, pipeline ring,
                  wgmma_schedule<GROUPED> tiles, int warp) {
    constexpr int MOST = GROUPED ? FFN_WGMMA_MAX_GROUP_TOKENS : FFN_WGMMA_MAX_TOKENS;
    const int warpgroup = warp / 4, half_width = plan.warpgroups * FFN_WGMMA_ROWS;
    const uint32_t second_half = half_width * LINE_BYTES / 16;  // in a descriptor's units
    tall_output<DTYPE, MOST, GROUPED, wgmma_schedule<GROUPED>> output(p, memory, tiles, warp, plan.warpgroups);
    while (tiles.next()) {
      output.begin_tile();
      float sums[2][MOST / 2];  // [half]
      forget_registers(sums[0]);
      forget_registers(sums[1]);
      with_constant<1, MOST / 8>(units_in(tiles.tokens.count, 8), [&](auto octets) {
        const auto multiply = [&](uint64_t x, uint64_t weights, bool accumulate) {
          constexpr int TOKENS = 8 * decltype(octets)::value;
          wgmma<DTYPE, TOKENS, WEIGHT_TRANSPOSED, false>(sums[0], weights, x, accumulate);
          wgmma<DTYPE, TOKENS, WEIGHT_TRANSPOSED, false>(sums[1], weights + second_half, x, accumulate);
        };
        multiply_tile<false, WEIGHT_TRANSPOSED>(memory, ring, tiles, warpgroup, plan.warpgroups, 0,
                                                warpgroup * SQUARE_BYTES, multiply);
      });
      pin_registers(sums[0]);
      pin_registers(sums[1]);
      output.finish_tile(sums);
      if (!GROUPED && plan.splits > 1) return;
    }
  }
};

template <ffn_dtype DTYPE>
static const void *tall_instance(bool weight_transposed, bool grouped) {
  using along_k = tall_consumer<DTYPE, false>;
  using along_n = tall_consumer<DTYPE, true>;
  if (grouped) return (const void *)(weight_transposed ? wgmma_kernel<along_n, true> : wgmma_kernel<along_k, true>);
  return (const void *)(weight_transposed ? wgmma_kernel<along_n, false> : wgmma_kernel<along_k, false>);
}
