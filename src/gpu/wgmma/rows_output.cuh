// What becomes of sums that lie in shared memory. A thread takes the same eight columns of both halves.
#pragma once

#include "gpu/wgmma/passes.cuh"
#include "gpu/wgmma/splits.cuh"

// For finish_in_registers.
template <ffn_dtype DTYPE>
struct chunk_output {
  using eight = float[FFN_CHUNK_ELEMENTS];
  const ffn_product &p;
  int32_t expert;
  int row, column, half_width;

  __device__ int column_of(int half) const { return (int)first_row_of_half(p, half, column, half_width); }

  __device__ __forceinline__ void add_bias(eight &sums, int half) const {
    if (column_of(half) >= (int)p.n) return;
    const ffn_addend &bias = bias_of_half(p, half);
    const int64_t first = expert * bias.row_stride + column_of(half) * bias.column_stride;
    const auto add_from = [&](ffn_dtype dtype) {
      UNROLL
      for (int i = 0; i < FFN_CHUNK_ELEMENTS; i++)
        sums[i] += load_element(dtype, bias.data, first + i * bias.column_stride);
    };
    if (bias.dtype == FFN_FLOAT32)
      add_from(FFN_FLOAT32);
    else
      add_from(DTYPE);
  }

  __device__ __forceinline__ void add_residual(eight &values, int half) const {
    if (column_of(half) >= (int)p.n) return;
    const uint4 pairs = *residual_column(p, column_of(half)).template at<uint4>(row);
    UNROLL
    for (int i = 0; i < 4; i++) add_residual_pair<DTYPE>(p, (&pairs.x)[i], &values[2 * i]);
  }

  __device__ __forceinline__ void store(const eight &values, int half) const {
    const matrix_column out = {p.out, p.out_stride, column_of(half)};
    if (column_of(half) < (int)p.n) *out.at<uint4>(row) = narrow_square<DTYPE>(values);
  }
};

// Asks for what finish_rows would otherwise wait for. `column` is the tile's first.
DEVICE void prefetch_for_rows(const ffn_product &p, const ffn_wgmma_plan &plan, const row_span &tokens, int column,
                              consumers team) {
  constexpr int PIECE = 32, PIECES = FFN_WGMMA_MAX_WIDTH / PIECE;  // no longer than a cache line
  if (tokens.order && __isGlobal(tokens.order) && team.own() < tokens.count)
    prefetch_nearby(tokens.order + tokens.first + team.own());
  const int offset = team.own() % PIECES * PIECE;
  if (!plan.scales_or_adds || offset >= plan.tile_outputs || column + offset >= (int)p.n) return;
  prefetch_addend(p.bias[0], tokens.expert, column + offset);
  prefetch_addend(p.bias[1], tokens.expert, column + offset);
  ROLLED
  for (int token = team.own() / PIECES; !tokens.order && token < tokens.count; token += team.threads / PIECES)
    prefetch_addend(p.residual, tokens.first + token, column + offset);
}

// A half has so many `chunks` of the output.
template <ffn_dtype DTYPE>
DEVICE void finish_rows(const ffn_product &p, const ffn_wgmma_plan &plan, const sum_rows &rows, int column,
                        uint32_t chunks, consumers team) {
  const uint32_t half_width = chunks * FFN_CHUNK_ELEMENTS;
  const int first_token = team.own() / chunks, own_chunk = team.own() % chunks;
  const int tokens_at_once = team.threads / chunks;
  if (first_token >= tokens_at_once) return;
  ROLLED
  for (int token = first_token; token < rows.tokens.count; token += tokens_at_once) {
    const int offset = known_from_here(own_chunk) * FFN_CHUNK_ELEMENTS;  // or the addresses of every option would spill
    const four *own = (const four *)(rows.data + token * rows.pitch + offset);
    if (!plan.has_whole_chunks) {
      ROLLED
      for (int i = 0; i < 2; i++)
        finish_halves(p, rows.tokens, token, column + offset + 4 * i, half_width, own[i], own[half_width / 4 + i]);
      continue;
    }
    float sums[2][FFN_CHUNK_ELEMENTS];
    UNROLL
    for (int i = 0; i < 4; i++) {
      const four loaded = own[i / 2 * half_width / 4 + i % 2];
      UNROLL
      for (int j = 0; j < 4; j++) sums[i / 2][i % 2 * 4 + j] = loaded.at[j];
    }
    chunk_output<DTYPE> output = {p, rows.tokens.expert, (int)rows.tokens.out_row(token), column + offset,
                                  (int)half_width};
    finish_in_registers<DTYPE>(p, plan, output, sums[0], sums[1], FFN_CHUNK_ELEMENTS);
  }
}
