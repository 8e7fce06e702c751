// The warps that empty the packed kernel's ring, apart from their main loop.
#pragma once

#include "gpu/decoding/decoders.cuh"
#include "gpu/packed/tile.cuh"

constexpr int CONSUMER_THREADS = FFN_PACKED_CONSUMERS * WARP;

// Leaves a warp's sums of the first eight tokens in shared memory, as partial[token][warp][weight row]. The others move
// up, since registers cannot be indexed.
template <int COUNT>
DEVICE void park_octet(float (&sums)[2][COUNT], int tokens, float *own_partial) {
  const int lane = threadIdx.x % WARP;
  UNROLL
  for (int i = 0; i < 8; i++) {
    const int token = lane % 4 * 2 + i % 2, row = i / 2 * 8 + lane / 4;
    if (token < tokens) own_partial[token * FFN_PACKED_PARTIAL_PITCH + row] = sums[i / 4][i % 4];
  }
  UNROLL
  for (int i = 0; i < 2 * (COUNT - 4); i++) sums[i % 2][i / 2] = sums[i % 2][i / 2 + 4];
}

// A thread takes the same four columns of both halves, for one token.
DEVICE void add_team_and_finish(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile, int octet,
                                const float *partial, bool rehearses) {
  constexpr int HALF = FFN_PACKED_TEAM_ROWS / 4;  // in fours
  const int token = threadIdx.x / HALF >> plan.teams_shift, column = 4 * (threadIdx.x & (HALF << plan.teams_shift) - 1);
  if (token >= 8 || 8 * octet + token >= tile.tokens.count || column >= tile.weights.half_width) return;
  const int first_warp = column / FFN_PACKED_TEAM_ROWS << plan.team_shift;
  const four *of_token = (const four *)(partial + token * FFN_PACKED_PARTIAL_PITCH);
  const four *sums = of_token + 2 * HALF * first_warp + column / 4 % HALF;
  four total[2] = {sums[0], sums[HALF]};
#pragma unroll 3
  for (int warp = 1; warp < 1 << plan.team_shift; warp++) {
    UNROLL
    for (int i = 0; i < 8; i++) total[i / 4].at[i % 4] += sums[(2 * warp + i / 4) * HALF].at[i % 4];
  }
  finish_halves(p, tile.tokens, 8 * octet + token, tile.weights.column + column, tile.weights.half_width, total[0],
                total[1], rehearses);
}

template <class Loop, int COUNT>
DEVICE void multiply_tile(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile, pipeline &ring,
                          uint32_t stages, int warp, float (&sums)[2][COUNT]) {
  const int team_size = 1 << plan.team_shift, first_row = (warp >> plan.team_shift) * FFN_PACKED_TEAM_ROWS;
  const lane_rows rows(p, plan.staging, tile.weights, first_row);
  const bool has_rows = first_row < tile.weights.half_width;
  wait_for_earlier_kernels();
  Loop::multiply({p, plan, ring, stages, rows, tile.tokens.count, warp & team_size - 1, team_size, has_rows}, sums);
  apply_tensor_scales(p, tile.tokens.expert, sums);
}

template <int COUNT>
DEVICE void finish_tile(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile, float *partial,
                        int warp, float (&sums)[2][COUNT], bool rehearses) {
  ROLLED
  for (int octet = 0; 8 * octet < (rehearses ? 1 : tile.tokens.count); octet++) {
    sync_some_threads(CONSUMER_THREADS);  // the previous sums have been read
    park_octet(sums, tile.tokens.count - 8 * octet, partial + warp * 2 * FFN_PACKED_TEAM_ROWS);
    sync_some_threads(CONSUMER_THREADS);
    add_team_and_finish(p, plan, tile, octet, partial, rehearses);
  }
}

// The first epilogue would wait for its code, behind the weights. So it is rehearsed while the previous kernel ends.
template <class Loop>
DEVICE void consume(const ffn_product &p, const ffn_packed_plan &plan, const tile_list &tiles, pipeline ring,
                    uint32_t stages, float *partial, int warp) {
  bool rehearses = plan.rehearses;
  ROLLED
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; rehearses = false) {
    const packed_tile tile(p, plan, tiles.at(index, round));
    float sums[2][Loop::MOST_TOKENS / 2] = {};
    if (!rehearses) {
      multiply_tile<Loop>(p, plan, tile, ring, stages, warp, sums);
      index += gridDim.x;
      round++;
    }
    finish_tile(p, plan, tile, partial, warp, sums, rehearses);
  }
}
