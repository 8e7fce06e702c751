// Tall tiles of the wgmma kernel: the weights take the instruction's side of 64, and the tokens the side that varies.
// So a tile has any multiple of 8 tokens, decided when it starts, which suits experts and awkward batches.
//
// Each of up to two warpgroups takes 64 rows of each half. A warp holds the sums of 16 of those, for every token.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/wgmma/kernel.cuh"

// The usual case. Results are rounded in registers and transposed through the warpgroup's staging, 32 tokens by 64
// columns at a time in alternate buffers, and leave as whole cache lines.
template <ffn_dtype DTYPE, int FUNCTION, int COUNT, class RowOf>
DEVICE void store_lines(const ffn_product &p, const float (&sums)[2][COUNT], int tokens, RowOf row_of, int column,
                        int half_width, uint32_t staging, uint32_t &buffer) {
  constexpr int ROUND = 32, HALVES = FUNCTION == NO_GATE ? 2 : 1;
  const int lane = threadIdx.x % WARP, thread = threadIdx.x % WARPGROUP;
  const uint32_t to = swizzled_chunk(lane / 16 * 8 + lane % 8, thread / WARP * 2 + lane / 8 % 2);
  const uint32_t from = swizzled_chunk(thread / 8, thread % 8);
  column += thread % 8 * 8;

  UNROLL
  for (int first = 0; first < 2 * COUNT; first += ROUND) {
    if (first >= tokens) break;
    UNROLL
    for (int half = 0; half < HALVES; half++) {
      const auto result = [&](int i) { return plain_result<FUNCTION>(p, sums[half][i], sums[1][i]); };
      const auto pair = [&](int i) { return narrow_pair(DTYPE, result(i), result(i + 1)); };
      buffer ^= ROUND * LINE_BYTES;
      UNROLL
      for (int i = 0; i < 2; i++) {
        const int at = first / 2 + 8 * i;
        store_matrices<true>(staging + buffer + to + 16 * i * LINE_BYTES,
                             {pair(at), pair(at + 2), pair(at + 4), pair(at + 6)});
      }
      sync_own_warpgroup();
      UNROLL
      for (int i = 0; i < 2; i++) {
        const uint4 line = load_shared(staging + buffer + from + 16 * i * LINE_BYTES);
        if (first + 16 * i + thread / 8 < tokens && column + half * half_width < p.n)
          *(uint4 *)((uint16_t *)p.out + row_of(first / 16 + i) * p.out_stride + column + half * half_width) = line;
      }
    }
  }
}

// Any other output. The sums pass through the warp's staging, 8 tokens at a time. `row` is the warp's first in its
// half.
template <int COUNT>
DEVICE void finish_octets(const ffn_product &p, bool interleaved, const float (&sums)[2][COUNT], const row_span &tokens,
                          int column, int row, int half_width, float *staging) {
  constexpr int PITCH = 36;
  const int lane = threadIdx.x % WARP, quarter = lane % 4;
  // Interleaved rows are sorted into gate and up, and then each half supplies 8 outputs.
  float *target = staging + 2 * quarter * PITCH + (interleaved ? lane / 4 % 2 * 16 + lane / 8 : lane / 4);
  const int next_half = interleaved ? 8 : 16, next_rows = interleaved ? 4 : 8;
  column += interleaved ? (quarter / 2 * half_width + row) / 2 + quarter % 2 * 4 : row + 4 * quarter;
  ROLLED
  for (int octet = 0; 8 * octet < tokens.count; octet++) {
    with_constant<0, COUNT / 4 - 1>(octet, [&](auto known) {  // registers cannot be indexed
      UNROLL
      for (int i = 0; i < 8; i++)
        target[i % 2 * PITCH + i / 4 * next_half + i / 2 % 2 * next_rows] = sums[i / 4][4 * known.value + i % 4];
    });
    __syncwarp();
    const four *first = (const four *)(staging + lane / 4 * PITCH) + quarter;
    finish_halves(p, tokens, 8 * octet + lane / 4, column, half_width, first[0], first[4]);
    __syncwarp();
  }
}

// See splits.cuh. `row` is the warp's first in its half.
template <int COUNT>
DEVICE void publish_octets(bool interleaved, const float (&sums)[2][COUNT], int tokens, int row, int half_width,
                           float *rows) {
  const int lane = threadIdx.x % WARP, pitch = ffn_wgmma_sums_pitch(2 * half_width);
  row += lane / 4;
  float *target = rows + lane % 4 * 2 * pitch + (interleaved ? row % 2 * half_width + row / 2 : row);
  const int next_half = interleaved ? half_width / 2 : half_width, next_rows = interleaved ? 4 : 8;
  UNROLL
  for (int octet = 0; octet < COUNT / 4; octet++, target += 8 * pitch) {
    if (8 * octet >= tokens) break;
    UNROLL
    for (int i = 0; i < 8; i++)
      target[i % 2 * pitch + i / 4 * next_half + i / 2 % 2 * next_rows] = sums[i / 4][4 * octet + i % 4];
  }
}

template <ffn_dtype DTYPE, bool WEIGHT_TRANSPOSED>
struct tall_consumer {
  static constexpr int WARPGROUPS = 2;

  DEVICE int width(const ffn_wgmma_plan &plan) { return 2 * plan.warpgroups * FFN_WGMMA_ROWS; }

  template <bool GROUPED>
  DEVICE void run(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory &memory, pipeline ring,
                  wgmma_schedule<GROUPED> tiles, int warp) {
    constexpr int MOST = GROUPED ? FFN_WGMMA_MAX_GROUP_TOKENS : FFN_WGMMA_MAX_TOKENS;
    const int warpgroup = warp / 4, half_width = plan.warpgroups * FFN_WGMMA_ROWS;
    const uint32_t second_half = half_width * LINE_BYTES / 16;  // in a descriptor's units
    uint32_t buffer = 0;
    while (tiles.next()) {
      // Where the thread's share of each 16 tokens goes. A group's rows are looked up now, to arrive meanwhile.
      const auto look_up = [&](int i) { return (int)tiles.tokens.out_row(16 * i + threadIdx.x % WARPGROUP / 8); };
      int rows[MOST / 16];
      UNROLL
      for (int i = 0; GROUPED && i < MOST / 16; i++)
        rows[i] = 16 * i + threadIdx.x % WARPGROUP / 8 < tiles.tokens.count ? look_up(i) : 0;
      const auto row_of = [&](int i) { return GROUPED ? rows[i] : look_up(i); };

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

      if (!GROUPED && plan.splits > 1)
        return publish_octets(plan.layout.interleaved, sums, tiles.tokens.count, 16 * warp, half_width,
                              claim_ring_for_sums(memory));
      if (plan.plain_output)
        with_plain_gate(p, [&](auto function) {
          store_lines<DTYPE, decltype(function)::value>(
              p, sums, tiles.tokens.count, row_of, tiles.column + warpgroup * FFN_WGMMA_ROWS, half_width,
              shared_address(memory.staging()) + 4 * warpgroup * FFN_WGMMA_TALL_STAGING, buffer);
        });
      else
        finish_octets(p, plan.layout.interleaved, sums, tiles.tokens, tiles.column, 16 * warp, half_width,
                      (float *)(memory.staging() + warp * FFN_WGMMA_TALL_STAGING));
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
