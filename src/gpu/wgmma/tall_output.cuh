// What becomes of a tall tile's sums. A warp holds 16 rows of each half, for up to MOST tokens.
#pragma once

#include "gpu/wgmma/passes.cuh"
#include "gpu/wgmma/splits.cuh"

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
  const int lane = threadIdx.x % WARP, pitch = ffn_wgmma_sums_pitch(2 * half_width, true);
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

// One for each consumer warp. Call begin_tile before a tile's main loop, and finish_tile after it. In between it holds
// one register, or three with groups. `Tiles` has the current one's tokens and column.
template <ffn_dtype DTYPE, int MOST, bool GROUPED, class Tiles>
class tall_output {
  static constexpr int ROUND = 32;    // tokens that are stored together
  using half_sums = float[MOST / 2];  // of every 8 tokens: two for one row, and the same two for the row 8 later
  static_assert(MOST % ROUND == 0);

 public:
  // So many warpgroups lie side by side in a half.
  __device__ tall_output(const ffn_product &p, const wgmma_memory &memory, const Tiles &tiles, int warp, int warpgroups)
      : p(p), plan(memory.plan), memory(memory), tiles(tiles), warp(warp), warpgroups(warpgroups) {}

  // Asks for a group's rows and for what the epilogue adds, to arrive during the main loop.
  __device__ __forceinline__ void begin_tile() {
    const int lane = threadIdx.x % WARP, half = lane / 16;
    UNROLL
    for (int i = 0; GROUPED && i < 2; i++) {
      const int token = 128 * i + lane / 4 * 16 + warp % 4 * 4 + lane % 4;
      rows[i] = token < tiles.tokens.count ? (int)tiles.tokens.out_row(token) : 0;
    }
    if (!plan.scales_or_adds || !plan.stores_lines) return;
    if (p.bias[0].data || p.bias[1].data)
      bias =
          request_bias(p, bias_of_half(p, half), tiles.tokens.expert, first_column(half) + warp % 4 * 16 + lane % 16);
    if (!p.residual.data || first_column(half) >= (int)p.n) return;
    ROLLED
    for (int token = warp % 4 * 16 + lane % 16; token < tiles.tokens.count; token += 64)
      prefetch_line(residual_column(p, first_column(half)).template at<char>((int)tiles.tokens.first + token));
  }

  // With splits, a block has no further tile.
  __device__ __forceinline__ void finish_tile(half_sums (&sums)[2]) {
    if (!GROUPED && plan.splits > 1)
      publish_octets(plan.layout.interleaved, sums, tiles.tokens.count, first_row(), half_width(),
                     claim_ring_for_sums(memory));
    else if (plan.stores_lines)
      finish_lines(sums);
    else
      finish_octets(p, plan.layout.interleaved, sums, tiles.tokens, tiles.column, first_row(), half_width(),
                    (float *)(memory.staging() + warp * FFN_WGMMA_TALL_STAGING));
  }

  __device__ __forceinline__ void finish_lines(half_sums (&sums)[2]) {
    finish_in_registers<DTYPE>(p, plan, *this, sums[0], sums[1], (tiles.tokens.count + 7) / 8 * 4);
  }

  // ---- For finish_in_registers ----

  __device__ __forceinline__ void add_bias(half_sums &sums, int half) const {
    float of_row[2];
    UNROLL
    for (int i = 0; i < 2; i++)
      of_row[i] = bias_in_lane<DTYPE>(bias_of_half(p, half), bias, 16 * half + 8 * i + threadIdx.x % WARP / 4);
    UNROLL
    for (int i = 0; i < MOST / 2; i++) sums[i] += of_row[i / 2 % 2];
  }

  // It comes the way that the results leave. The plan gives groups no residual here.
  __device__ __forceinline__ void add_residual(half_sums &values, int half) const {
    if (GROUPED) return;
    constexpr int STAGED = 2 * ROUND, AT_ONCE = MOST <= 2 * STAGED ? MOST : STAGED;  // as the registers allow
    const line_places at = places(half);
    const matrix_column residual = residual_column(p, at.column);
    uint4 chunks[AT_ONCE / 16];
    UNROLL
    for (int first = 0; first < MOST; first += STAGED) {
      if (first >= tiles.tokens.count) break;
      UNROLL
      for (int i = 0; i < AT_ONCE / 16 && first % AT_ONCE == 0; i++)
        chunks[i] = first + 16 * i < at.room ? *residual.at<uint4>(out_row(first + 16 * i)) : uint4{};
      sync_own_warpgroup();  // the staging is free
      UNROLL
      for (int token = 0; token < STAGED; token += 16)
        in_shared<uint4>(at.of_chunk + token * LINE_BYTES) = chunks[(first % AT_ONCE + token) / 16];
      sync_own_warpgroup();
      UNROLL
      for (int token = 0; token < STAGED; token += 16)
        add_residual_square<DTYPE>(p, load_matrices<true>(at.of_square + token * LINE_BYTES),
                                   &values[(first + token) / 2]);
    }
  }

  // Results are transposed through the warpgroup's staging, in alternate buffers, and leave as whole cache lines.
  __device__ __forceinline__ void store(const half_sums &values, int half) const {
    const line_places at = places(half);
    const matrix_column out = {p.out, p.out_stride, at.column};
    const auto buffer_of = [](int token) { return token % (2 * ROUND) * LINE_BYTES; };
    sync_own_warpgroup();  // the last call may have ended in the first buffer
    UNROLL
    for (int first = 0; first < MOST; first += ROUND) {
      if (first >= tiles.tokens.count) break;
      UNROLL
      for (int token = first; token < first + ROUND; token += 16)
        store_matrices<true>(at.of_square + buffer_of(token), narrow_square<DTYPE>(&values[token / 2]));
      sync_own_warpgroup();
      const uint4 chunks[] = {load_shared(at.of_chunk + buffer_of(first)),
                              load_shared(at.of_chunk + buffer_of(first + 16))};
      UNROLL
      for (int token = first; token < first + ROUND; token += 16) {
        uint4 *target = out.at<uint4>(out_row(token));
        if (token < at.room) *target = chunks[token / 16 % 2];
      }
    }
  }

 private:
  const ffn_product &p;
  const ffn_wgmma_plan &plan;
  const wgmma_memory &memory;
  const Tiles &tiles;
  const int warp, warpgroups;
  uint32_t bias = 0;  // the lanes have the warp's rows of the first half, and then of the second
  int rows[2];        // of out. A warp stores 4 of every 16 tokens, and its lanes have those in order.

  __device__ int first_row() const { return 16 * warp; }
  __device__ int half_width() const { return warpgroups * FFN_WGMMA_ROWS; }
  __device__ int first_column(int half) const {
    return (int)first_row_of_half(p, half, tiles.column, half_width()) +
           (warpgroups > 1 ? warp / 4 * FFN_WGMMA_ROWS : 0);
  }

  // Of 16 tokens in the warpgroup's staging, a thread has a row of one matrix, and one chunk of a line of the output.
  struct line_places {
    uint32_t of_square, of_chunk;
    int column, room;  // the chunk exists in those 16 that start before `room`
  };

  __device__ __forceinline__ line_places places(int half) const {
    const uint32_t lane = threadIdx.x % WARP, thread = threadIdx.x % WARPGROUP;
    const uint32_t staging = shared_address(memory.staging()) + warp / 4 * 4 * FFN_WGMMA_TALL_STAGING;
    const int column = first_column(half) + thread % 8 * FFN_CHUNK_ELEMENTS;
    return {staging + swizzled_chunk(lane / 16 * 8 + lane % 8, thread / WARP * 2 + lane / 8 % 2),
            staging + swizzled_chunk(thread / 8, thread % 8), column,
            column < (int)p.n ? tiles.tokens.count - (int)thread / 8 : 0};
  }

  // For the one of 16 tokens that this thread stores.
  __device__ int out_row(int first) const {
    if (!GROUPED) return (int)tiles.tokens.first + first + threadIdx.x % WARPGROUP / 8;
    return __shfl_sync(~0U, rows[first / 128], first % 128 / 4 + threadIdx.x % WARP / 8);
  }
};
