// What becomes of a wide tile's sums. A warp holds all WIDTH columns of 16 tokens.
#pragma once

#include "gpu/device/fragments.cuh"
#include "gpu/wgmma/passes.cuh"
#include "gpu/wgmma/splits.cuh"

// Any other output. The sums pass through the warp's staging, 16 columns of each half at a time.
template <int WIDTH>
DEVICE void finish_by_warp(const ffn_product &p, bool interleaved, const float (&sums)[WIDTH / 2],
                           const row_span &tokens, int token, int column, float *staging) {
  constexpr int PART = 16, PITCH = 2 * PART + 8, PARTS = WIDTH / 2 / PART;
  ROLLED
  for (int part = 0; part < PARTS; part++) {
    UNROLL
    for (int known = 0; known < PARTS; known++) {  // registers cannot be indexed
      if (known != part) continue;
      UNROLL
      for (int octet = 0; octet < 4; octet++) {
        if (interleaved)
          stage_fragment(staging, PITCH, PART, true, octet, &sums[4 * (4 * known + octet)]);
        else
          stage_fragment(staging, PITCH, PART, false, octet,
                         &sums[4 * (2 * known + octet % 2) + octet / 2 * (WIDTH / 4)]);
      }
    }
    __syncwarp();
    ROLLED
    for (int item = threadIdx.x % WARP; item < 16 * PART / 4; item += WARP) {
      const four *first = (const four *)(staging + item / 4 * PITCH) + item % 4;
      finish_halves(p, tokens, token + item / 4, column + part * PART + item % 4 * 4, WIDTH / 2, first[0],
                    first[PART / 4]);
    }
    __syncwarp();
  }
}

// See splits.cuh. `rows` are the warp's.
template <int WIDTH>
DEVICE void publish_split(bool interleaved, const float (&sums)[WIDTH / 2], float *rows, int pitch, int count) {
  UNROLL
  for (int octet = 0; octet < WIDTH / 8; octet++)
    stage_fragment(rows, pitch, WIDTH / 2, interleaved, octet, &sums[4 * octet], count);
}

// One for each consumer warp. Call begin_tile before a tile's main loop, finish_tile after it, and close at the end.
template <ffn_dtype DTYPE, int WIDTH>
class wide_output {
  static constexpr int HALF = WIDTH / 2, LINE_COLUMNS = LINE_BYTES / FFN_OPERAND_BYTES;
  using half_sums = float[HALF / 2];  // of every 8 columns: two for one token, and the same two for the token 8 later

 public:
  __device__ wide_output(const ffn_product &p, const wgmma_memory &memory, const wgmma_schedule<false> &tiles, int warp)
      : p(p), plan(memory.plan), memory(memory), tiles(tiles), warp(warp) {}

  // Asks for what the epilogue adds, to arrive during the main loop.
  __device__ __forceinline__ void begin_tile() {
    const int lane = threadIdx.x % WARP;
    if (!plan.scales_or_adds || !plan.stores_lines) return;
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (!bias_of_half(p, half).data) continue;
      UNROLL
      for (int i = 0; i * WARP < HALF; i++)
        biases[half][i] = request_bias(p, bias_of_half(p, half), 0, first_column(half) + i * WARP + lane);
    }
    const int token = first_token() + lane % 16, end = min(tiles.column + plan.tile_outputs, (int)p.n);
    if (!p.residual.data || token >= tiles.tokens.count) return;
    ROLLED
    for (int column = tiles.column + lane / 16 * LINE_COLUMNS; column < end; column += 2 * LINE_COLUMNS)
      prefetch_line(residual_column(p, column).template at<char>((int)tiles.tokens.first + token));
  }

  // With splits, a block has no further tile.
  __device__ __forceinline__ void finish_tile(const float (&sums)[WIDTH / 2], bool rehearses) {
    if (plan.splits > 1) {
      constexpr int PITCH = ffn_wgmma_sums_pitch(WIDTH, false);
      float *rows = claim_ring_for_sums(memory) + first_token() * PITCH;
      if (first_token() < tiles.tokens.count) publish_split<WIDTH>(plan.layout.interleaved, sums, rows, PITCH, 16);
      return;
    }
    if (first_token() >= tiles.tokens.count && !rehearses) return;
    if (plan.stores_lines) return finish_lines(sums);
    if (plan.stored.count) return store_split(sums);
    finish_by_warp<WIDTH>(p, plan.layout.interleaved, sums, tiles.tokens, first_token(), tiles.column,
                          (float *)staging());
  }

  __device__ void close() const {
    if (elect_one_lane()) wait_for_stores_to_read<0>();
  }

  // ---- For passes.cuh ----

  __device__ __forceinline__ void add_bias(half_sums &sums, int half) const {
    UNROLL
    for (int i = 0; i < HALF / 4; i++) {
      const int column = i / 2 * 8 + i % 2;
      const float bias =
          bias_in_lane<DTYPE>(bias_of_half(p, half), biases[half][column / WARP], column % WARP + threadIdx.x % 4 * 2);
      sums[column / 2 + i % 2] += bias;
      sums[column / 2 + i % 2 + 2] += bias;
    }
  }

  // Tokens that do not exist read the last one's.
  __device__ __forceinline__ void add_residual(half_sums &values, int half) const {
    const int lane = threadIdx.x % WARP, column = first_column(half);
    const matrix_column own = residual_column(p, column + lane % 4 * 2);
    uint32_t pairs[HALF / 4];
    UNROLL
    for (int i = 0; i < HALF / 4; i++) {
      const int token = min((int)tiles.tokens.first + first_token() + i % 2 * 8 + lane / 4, (int)p.m - 1);
      const uint32_t *row = own.at<uint32_t>(token);
      pairs[i] = i / 2 * 8 < (int)p.n - column ? row[i / 2 * 4] : 0;
    }
    UNROLL
    for (int i = 0; i < HALF / 4; i++) add_residual_pair<DTYPE>(p, pairs[i], &values[2 * i]);
  }

  __device__ __forceinline__ void store(const half_sums &values, int half) { store_boxes(values, first_column(half)); }

 private:
  const ffn_product &p;
  const ffn_wgmma_plan &plan;
  const wgmma_memory &memory;
  const wgmma_schedule<false> &tiles;
  const int warp;
  uint32_t buffer = 0;                                // its offset in the staging
  uint32_t biases[2][(HALF + WARP - 1) / WARP] = {};  // of each half; the lanes have neighbouring columns

  __device__ int first_token() const { return 16 * warp; }
  __device__ int first_column(int half) const { return (int)first_row_of_half(p, half, tiles.column, HALF); }
  __device__ char *staging() const { return memory.staging() + warp * FFN_WGMMA_WIDE_STAGING; }

  // Without an activation both halves are stored together, since the copy engine is slow with narrow boxes.
  __device__ __forceinline__ void finish_lines(const float (&sums)[WIDTH / 2]) {
    if (!p.activates && !plan.scales_or_adds) return store_boxes(sums, tiles.column);  // with no passes to jump over
    float values[WIDTH / 2];
    UNROLL
    for (int i = 0; i < WIDTH / 2; i++) values[i] = sums[i];
    auto &halves = *(half_sums(*)[2])values;
    if (plan.scales_or_adds) scale_and_add_biases(p, *this, halves[0], halves[1]);
    if (p.activates) return activate_and_store<DTYPE>(p, *this, halves[0], halves[1], HALF / 2);
    if (p.residual.data) {
      add_residual(halves[0], 0);
      add_residual(halves[1], 1);
    }
    store_boxes(values, tiles.column);
  }

  __device__ __forceinline__ void store_split(const float (&sums)[WIDTH / 2]) const {
    const int pitch = plan.stored.tiles * WIDTH, row = blockIdx.y * (int)p.m + (int)tiles.tokens.first + first_token();
    float *rows = plan.stored.sums + row * pitch + tiles.column * ffn_weight_count(&p);
    __builtin_assume(__isGlobal(rows));
    publish_split<WIDTH>(false, sums, rows, pitch, tiles.tokens.count - first_token());
  }

  // For rows that the copy engine cannot write. Neighbouring lanes have neighbouring columns of those that are staged.
  __device__ __forceinline__ void store_elements(uint32_t staged, int box, int column, int columns) const {
    const int tokens = min(tiles.tokens.count - first_token(), 16);
    ROLLED
    for (int c = threadIdx.x % WARP; c < min(columns, (int)p.n - column); c += WARP) {
      uint16_t *target = (uint16_t *)p.out + (tiles.tokens.first + first_token()) * p.out_stride + column + c;
#pragma unroll 4
      for (int token = 0; token < tokens; token++, target += p.out_stride) {
        const uint32_t offset = FFN_OPERAND_BYTES * ((c / box * 16 + token) * box + c % box);
        *target = in_shared<uint16_t>(staged + swizzled_in_box(offset, box / FFN_CHUNK_ELEMENTS));
      }
    }
    __syncwarp();
  }

  // Results leave a line's columns at a time, from alternate buffers. Through the copy engine, the next tile starts
  // while the last stores are still under way.
  template <int COUNT>
  __device__ __forceinline__ void store_boxes(const float (&values)[COUNT], int column) {
    constexpr int COLUMNS = 2 * COUNT;
    const int lane = threadIdx.x % WARP, box = ffn_wgmma_box_width(COLUMNS);
    UNROLL
    for (int first = 0; first < COLUMNS; first += LINE_COLUMNS) {
      buffer ^= FFN_WGMMA_WIDE_STAGING / 2;
      const uint32_t start = shared_address(staging()) + buffer;
      if (elect_one_lane()) wait_for_stores_to_read<1>();
      __syncwarp();
      UNROLL
      for (int c = 0; c < LINE_COLUMNS && first + c < COLUMNS; c += 16) {
        const uint32_t offset = FFN_OPERAND_BYTES * ((c / box * 16 + lane % 16) * box + c % box + lane / 16 * 8);
        store_matrices<false>(start + swizzled_in_box(offset, box / FFN_CHUNK_ELEMENTS),
                              narrow_square<DTYPE>(&values[(first + c) / 2]));
      }
      fence_before_async_use();
      __syncwarp();
      if (!plan.has_whole_chunks) {
        store_elements(start, box, column + first, min(COLUMNS - first, LINE_COLUMNS));
      } else if (first_token() < tiles.tokens.count && elect_one_lane()) {
        UNROLL
        for (int c = 0; c < LINE_COLUMNS && first + c < COLUMNS; c += box)
          store_box(&plan.out, column + first + c, (int)tiles.tokens.first + first_token(),
                    start + FFN_OPERAND_BYTES * 16 * c);
        commit_stores();
      }
    }
  }
};
