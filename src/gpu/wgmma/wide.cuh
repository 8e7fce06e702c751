// Wide tiles of the wgmma kernel: each of up to three warpgroups multiplies 64 tokens by the tile's WIDTH weight rows.
// A warp holds the sums of 16 tokens.
#pragma once

#include "gpu/device/fragments.cuh"
#include "gpu/wgmma/kernel.cuh"

// The usual case. Results are rounded in registers and leave through the copy engine, 64 columns at a time from
// alternate buffers, so the next tile starts while the last stores are still under way.
template <ffn_dtype DTYPE, int WIDTH, int FUNCTION>
DEVICE void store_boxes(const ffn_product &p, const CUtensorMap *out, const float (&sums)[WIDTH / 2], int token,
                        int column, uint32_t staging, uint32_t &buffer) {
  constexpr int OUTPUTS = FUNCTION == NO_GATE ? WIDTH : WIDTH / 2, ROUND = 64;
  const int lane = threadIdx.x % WARP, box = ffn_wgmma_box_width(OUTPUTS);
  const auto result = [&](int i) { return plain_result<FUNCTION>(p, sums[i], sums[(i + WIDTH / 4) % (WIDTH / 2)]); };
  const auto pair = [&](int i) { return narrow_pair(DTYPE, result(i), result(i + 1)); };

  UNROLL
  for (int first = 0; first < OUTPUTS; first += ROUND) {
    uint4 rounded[ROUND / 16];
    UNROLL
    for (int c = 0; c < ROUND && first + c < OUTPUTS; c += 16) {
      const int i = (first + c) / 2;
      rounded[c / 16] = {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
    }
    buffer ^= FFN_WGMMA_WIDE_STAGING / 2;
    if (elect_one_lane()) wait_for_stores_to_read<1>();
    __syncwarp();
    UNROLL
    for (int c = 0; c < ROUND && first + c < OUTPUTS; c += 16) {
      const uint32_t offset = FFN_OPERAND_BYTES * ((c / box * 16 + lane % 16) * box + c % box + lane / 16 * 8);
      store_matrices<false>(staging + buffer + swizzled_in_box(offset, box / FFN_CHUNK_ELEMENTS), rounded[c / 16]);
    }
    fence_before_async_use();
    __syncwarp();
    if (elect_one_lane()) {
      UNROLL
      for (int c = 0; c < ROUND && first + c < OUTPUTS; c += box)
        store_box(out, column + first + c, token, staging + buffer + FFN_OPERAND_BYTES * 16 * c);
      commit_stores();
    }
  }
}

// Any other output. The sums pass through the warp's staging, 16 columns of each half at a time.
template <int WIDTH>
DEVICE void finish_by_warp(const ffn_product &p, bool interleaved, const float (&sums)[WIDTH / 2],
                           const row_span &tokens, int token, int column, float *staging) {
  constexpr int PIECE = 16, PITCH = 2 * PIECE + 8, PIECES = WIDTH / 2 / PIECE;
  ROLLED
  for (int piece = 0; piece < PIECES; piece++) {
    UNROLL
    for (int known = 0; known < PIECES; known++) {  // registers cannot be indexed
      if (known != piece) continue;
      UNROLL
      for (int octet = 0; octet < 4; octet++) {
        if (interleaved)
          stage_fragment(staging, PITCH, PIECE, true, octet, &sums[4 * (4 * known + octet)]);
        else
          stage_fragment(staging, PITCH, PIECE, false, octet,
                         &sums[4 * (2 * known + octet % 2) + octet / 2 * (WIDTH / 4)]);
      }
    }
    __syncwarp();
    ROLLED
    for (int item = threadIdx.x % WARP; item < 16 * PIECE / 4; item += WARP) {
      const four *first = (const four *)(staging + item / 4 * PITCH) + item % 4;
      finish_halves(p, tokens, token + item / 4, column + piece * PIECE + item % 4 * 4, WIDTH / 2, first[0],
                    first[PIECE / 4]);
    }
    __syncwarp();
  }
}

// See splits.cuh. `rows` are the warp's.
template <int WIDTH>
DEVICE void publish_split(bool interleaved, const float (&sums)[WIDTH / 2], float *rows) {
  UNROLL
  for (int octet = 0; octet < WIDTH / 8; octet++)
    stage_fragment(rows, ffn_wgmma_sums_pitch(WIDTH), WIDTH / 2, interleaved, octet, &sums[4 * octet]);
}

template <ffn_dtype DTYPE, int WIDTH>
struct wide_consumer {
  static constexpr int WARPGROUPS = ffn_wgmma_max_warpgroups(WIDTH);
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

  DEVICE void run(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory &memory, pipeline ring,
                  schedule tiles, int warp) {
    const int warpgroup = warp / 4, token = 16 * warp;
    const ffn_tile_layout layout = plan.layout;
    char *staging = memory.staging() + warp * FFN_WGMMA_WIDE_STAGING;
    uint32_t buffer = 0;

    while (tiles.next()) {
      float sums[WIDTH / 2];
      constexpr bool CAN_TRANSPOSE = WIDTH % 64 == 0;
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

      if (plan.splits > 1) {
        float *rows = claim_ring_for_sums(memory) + token * ffn_wgmma_sums_pitch(WIDTH);
        if (token < tiles.tokens.count) publish_split<WIDTH>(layout.interleaved, sums, rows);
        return;
      }
      if (token >= tiles.tokens.count) continue;
      if (plan.plain_output)
        with_plain_gate(p, [&](auto function) {
          store_boxes<DTYPE, WIDTH, decltype(function)::value>(p, &plan.out, sums, (int)tiles.tokens.first + token,
                                                               tiles.column, shared_address(staging), buffer);
        });
      else
        finish_by_warp<WIDTH>(p, layout.interleaved, sums, tiles.tokens, token, tiles.column, (float *)staging);
    }
    if (elect_one_lane()) wait_for_stores_to_read<0>();
  }
};

template <ffn_dtype DTYPE, int WIDTH = FFN_WGMMA_MAX_WIDTH>
static const void *wide_instance(int width) {
  if constexpr (WIDTH > FFN_WGMMA_WIDTH_STEP)
    if (width < WIDTH) return wide_instance<DTYPE, WIDTH - FFN_WGMMA_WIDTH_STEP>(width);
  return (const void *)wgmma_kernel<wide_consumer<DTYPE, WIDTH>, false>;
}
