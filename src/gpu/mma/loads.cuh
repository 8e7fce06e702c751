// How the mma kernel's operands reach shared memory. A stage is x and then the weights, each in two halves.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx.cuh"
#include "gpu/device/swizzle.cuh"
#include "gpu/mma/parameters.h"

// Where the chunk that starts at (row, input) lies in an operand's stage. A transposed operand is kept as it comes, in
// squares of 64 inputs by 64 rows.
template <bool TRANSPOSED>
DEVICE uint32_t chunk_offset(int row, int input) {
  const int line = TRANSPOSED ? row / 64 * 64 + input : row;
  return swizzled_chunk(line, (TRANSPOSED ? row % 64 : input) / FFN_CHUNK_ELEMENTS);
}

// One thread's share in copying half of an operand's tile, stage by stage. What lies outside the matrix becomes zero.
template <int HALF, bool TRANSPOSED>
struct half_loader {
  static constexpr int CHUNKS = (TRANSPOSED ? HALF : FFN_TILE_DEPTH) / FFN_CHUNK_ELEMENTS,
                       LINES = FFN_MMA_THREADS / CHUNKS;
  const char *source;
  int64_t line_bytes;
  int rows_left;
  uint32_t target;

  DEVICE int own_row() { return TRANSPOSED ? threadIdx.x % CHUNKS * FFN_CHUNK_ELEMENTS : threadIdx.x / CHUNKS; }
  DEVICE int own_input() { return TRANSPOSED ? threadIdx.x / CHUNKS : threadIdx.x % CHUNKS * FFN_CHUNK_ELEMENTS; }

  template <class Matrix>
  __device__ half_loader(Matrix matrix, int half, int64_t first_row, int64_t rows) {
    if (TRANSPOSED) matrix.row_stride = 1;
    source = address_of_16_bits(matrix, first_row + own_row(), own_input());
    line_bytes = FFN_OPERAND_BYTES * (TRANSPOSED ? matrix.column_stride : matrix.row_stride);
    rows_left = (int)(rows - first_row) - own_row();
    target = chunk_offset<TRANSPOSED>(half * HALF + own_row(), own_input());
  }

  __device__ void load_next(uint32_t stage, int inputs_left) {
    inputs_left -= own_input();
    const int bytes = FFN_OPERAND_BYTES * max(min(TRANSPOSED ? rows_left : inputs_left, FFN_CHUNK_ELEMENTS), 0);
    UNROLL
    for (int line = 0; line < (TRANSPOSED ? FFN_TILE_DEPTH : HALF); line += LINES)
      copy_async(stage + target + line * LINE_BYTES, source + line * line_bytes,
                 line < (TRANSPOSED ? inputs_left : rows_left) ? bytes : 0);
    source += TRANSPOSED ? FFN_TILE_DEPTH * line_bytes : LINE_BYTES;
  }
};

// The same for a group's tokens, which lie anywhere.
template <int HALF>
struct half_gatherer {
  using dense = half_loader<HALF, false>;
  const char *source;
  uint32_t row_bytes, target;
  int rows[HALF / dense::LINES];  // negative where there is no token

  __device__ half_gatherer(const ffn_product &p, int half, const row_span &tokens)
      : source((const char *)p.x.data + FFN_OPERAND_BYTES * dense::own_input()),
        row_bytes(FFN_OPERAND_BYTES * (uint32_t)p.x.row_stride),
        target(chunk_offset<false>(half * HALF + dense::own_row(), dense::own_input())) {
    UNROLL
    for (int i = 0; i < FFN_COUNT(rows); i++) {
      const int token = half * HALF + i * dense::LINES + dense::own_row();
      rows[i] = token < tokens.count ? (int)tokens.x_row(p, token) : -1;
    }
  }

  __device__ void load_next(uint32_t stage, int inputs_left) {
    UNROLL
    for (int i = 0; i < FFN_COUNT(rows); i++)
      if (rows[i] >= 0)
        copy_or_zero_async(stage + target + i * dense::LINES * LINE_BYTES,
                           source + (uint64_t)(uint32_t)rows[i] * row_bytes, dense::own_input() < inputs_left);
    source += LINE_BYTES;
  }
};

template <int HALF, bool TRANSPOSED, bool GROUPED>
DEVICE auto x_loader(const ffn_product &p, const row_span &tokens, int half) {
  if constexpr (GROUPED)
    return half_gatherer<HALF>(p, half, tokens);
  else
    return half_loader<HALF, TRANSPOSED>(p.x, half, tokens.first + half * HALF, p.m);
}

template <int HALF, bool TRANSPOSED>
DEVICE half_loader<HALF, TRANSPOSED> weight_loader(const ffn_product &p, bool interleaved, int32_t expert,
                                                   int64_t column, int half) {
  if (interleaved) return {weight_of_half(p, 0, expert), half, 2 * column + half * HALF, 2 * p.n};
  return {weight_of_half(p, half, expert), half, first_row_of_half(p, half, column, HALF), p.n};
}

// One thread's share in copying a tile's stages, in order of k.
template <int HALF, class XLoader, class WeightLoader>
struct tile_loader {
  XLoader x[2];
  WeightLoader weights[2];

  __device__ void load_next(uint32_t stage, int inputs_left) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      x[half].load_next(stage, inputs_left);
      weights[half].load_next(stage + 2 * HALF * LINE_BYTES, inputs_left);
    }
    commit_copies();
  }
};
