// Wide tiles of the wgmma kernel: each of up to three warpgroups multiplies 64 tokens by the tile's WIDTH weight rows.
// A warp holds the sums of 16 tokens.
//
// A kernel starts with a cold instruction cache, and a block with one tile runs its epilogue only once. So a spare warp
// rehearses that during the main loop, and stores nothing.
#pragma once

#include "gpu/wgmma/kernel.cuh"
#include "gpu/wgmma/wide_output.cuh"

template <ffn_dtype DTYPE, int WIDTH>
struct wide_consumer {
  static constexpr int WARPGROUPS = ffn_wgmma_max_warpgroups(WIDTH);
  static constexpr ffn_dtype TYPE = DTYPE;
  static constexpr bool IS_TALL = false;
  using schedule = wgmma_schedule<false>;

  DEVICE int width(const ffn_wgmma_plan &) { return WIDTH; }

  template <bool X_TRANSPOSED, bool WEIGHT_TRANSPOSED>
  DEVICE void multiply(float (&sums)[WIDTH / 2], const wgmma_memory &memory, pipeline &ring, const schedule &tiles,
                       int warpgroup) {
    const int warpgroups = units_in(tiles.tokens.count, FFN_WGMMA_ROWS);
    multiply_tile<X_TRANSPOSED, WEIGHT_TRANSPOSED>(memory, ring, tiles, warpgroup, warpgroups, warpgroup * SQUARE_BYTES,
                                                   0, [&](uint64_t x, uint64_t weights, bool accumulate) {
                                                     wgmma<DTYPE, WIDTH, X_TRANSPOSED, WEIGHT_TRANSPOSED>(
                                                         sums, x, weights, accumulate);
                                                   });
    pin_registers(sums);
  }

  // A warpgroup with no tokens leaves the tensor cores to the others.
  DEVICE void skip(pipeline &ring, const schedule &tiles) {
    for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance()) {
      ring.wait_until_full();
      __syncwarp();
      release_stage(ring.empty(), tiles);
    }
  }

  DEVICE void take_steps(float (&sums)[WIDTH / 2], const wgmma_memory &memory, pipeline &ring, const schedule &tiles,
                         int warpgroup) {
    constexpr bool CAN_TRANSPOSE = WIDTH % 64 == 0;
    const ffn_tile_layout layout = memory.plan.layout;
    if (warpgroup * FFN_WGMMA_ROWS >= tiles.tokens.count)
      skip(ring, tiles);
    else if (CAN_TRANSPOSE && layout.weight_transposed && layout.x_transposed)
      multiply<true, CAN_TRANSPOSE>(sums, memory, ring, tiles, warpgroup);
    else if (CAN_TRANSPOSE && layout.weight_transposed)
      multiply<false, CAN_TRANSPOSE>(sums, memory, ring, tiles, warpgroup);
    else if (layout.x_transposed)
      multiply<true, false>(sums, memory, ring, tiles, warpgroup);
    else
      multiply<false, false>(sums, memory, ring, tiles, warpgroup);
  }

  DEVICE void run(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory &memory, pipeline ring,
                  schedule tiles, int warp) {
    const int warpgroup = warp / 4;
    const bool rehearses = warpgroup == plan.warpgroups;
    wide_output<DTYPE, WIDTH> output(p, memory, tiles, warp);

    while (tiles.next()) {
      output.begin_tile();
      float sums[WIDTH / 2];
      forget_registers(sums);
      if (!rehearses) take_steps(sums, memory, ring, tiles, warpgroup);
      output.finish_tile(sums, rehearses);
      if (plan.splits > 1 || rehearses) return;
    }
    output.close();
  }
};

template <ffn_dtype DTYPE, int WIDTH = FFN_WGMMA_MAX_WIDTH>
static const void *wide_instance(int width) {
  if constexpr (WIDTH > FFN_WGMMA_WIDTH_STEP)
    if (width < WIDTH) return wide_instance<DTYPE, WIDTH - FFN_WGMMA_WIDTH_STEP>(width);
  return (const void *)wgmma_kernel<wide_consumer<DTYPE, WIDTH>, false>;
}
