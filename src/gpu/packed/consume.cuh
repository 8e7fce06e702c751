// The warps that empty the packed kernel's ring, apart from their main loop.
#pragma once

#include "gpu/decoding/decoders.cuh"
#include "gpu/device/held_x.cuh"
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

// Where an octet has no more outputs than there are threads, each takes one. That ends the kernel soonest.
struct own_output {
  int token, half, column;  // the last within its half
  bool exists;

  DEVICE int shift(const ffn_product &p, const ffn_packed_plan &plan) { return 4 + plan.teams_shift + !p.paired; }

  DEVICE bool suits(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile) {
    return min(tile.tokens.count, 8) << shift(p, plan) <= CONSUMER_THREADS;
  }

  __device__ own_output(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile, int octet)
      : token(threadIdx.x >> shift(p, plan)),
        half(p.paired ? 0 : (threadIdx.x >> (4 + plan.teams_shift)) & 1),
        column(threadIdx.x & ((FFN_PACKED_TEAM_ROWS << plan.teams_shift) - 1)),
        exists(token < min(tile.tokens.count - 8 * octet, 8) && column < tile.weights.rows(p, half)) {}
};

DEVICE void finish_own_output(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile, int octet,
                              const float *partial) {
  constexpr int HALF = FFN_PACKED_TEAM_ROWS;
  const own_output own(p, plan, tile, octet);
  if (!own.exists) return;
  const int first_warp = own.column / HALF << plan.team_shift;
  const float *sums =
      partial + own.token * FFN_PACKED_PARTIAL_PITCH + (2 * first_warp + own.half) * HALF + own.column % HALF;
  float sum = 0, up = 0;
  UNROLL
  for (int warp = 0; warp < FFN_PACKED_CONSUMERS; warp++) {
    if (warp < 1 << plan.team_shift) sum += sums[2 * warp * HALF];
    if (warp < 1 << plan.team_shift && p.paired) up += sums[(2 * warp + 1) * HALF];
  }
  const int token = 8 * octet + own.token;
  const float factor = deferred_factor(plan.held, token);
  finish_one(p, tile.tokens, token, tile.weights.first_row(p, own.half) + own.column, sum * factor, up * factor);
}

// Otherwise a thread takes the same four columns of both halves, for one token.
DEVICE void finish_own_fours(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile, int octet,
                             const float *partial) {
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
  const float factor = deferred_factor(plan.held, 8 * octet + token);
  finish_halves(p, tile.tokens, 8 * octet + token, tile.weights.column + column, tile.weights.half_width,
                scale(total[0], factor), scale(total[1], factor));
}

template <int COUNT>
DEVICE void finish_tile(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile, float *partial,
                        int warp, float (&sums)[2][COUNT]) {
  ROLLED
  for (int octet = 0; 8 * octet < (COUNT == 4 ? 1 : tile.tokens.count); octet++) {
    sync_some_threads(CONSUMER_THREADS);  // the previous sums have been read
    park_octet(sums, tile.tokens.count - 8 * octet, partial + warp * 2 * FFN_PACKED_TEAM_ROWS);
    sync_some_threads(CONSUMER_THREADS);
    if (own_output::suits(p, plan, tile))
      finish_own_output(p, plan, tile, octet, partial);
    else
      finish_own_fours(p, plan, tile, octet, partial);
  }
}

template <class Loop>
DEVICE void consume(const ffn_product &p, const ffn_packed_plan &plan, const tile_list &tiles, pipeline ring,
                    uint32_t stages, float *partial, int warp) {
  const int team_size = 1 << plan.team_shift, first_row = (warp >> plan.team_shift) * FFN_PACKED_TEAM_ROWS;
  wait_for_earlier_kernels();
  ROLLED
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const packed_tile tile(p, plan, tiles.at(index, round));
    if (tile.tokens.count == 0) continue;
    if (plan.has_addend) {
      const own_output own(p, plan, tile, 0);
      if (own.exists) prefetch_addends(p, tile.tokens, own.token, tile.weights.first_row(p, own.half) + own.column);
    }
    float sums[2][Loop::MOST_TOKENS / 2] = {};
    Loop::multiply({p, plan, ring, stages, tile.weights, first_row, tile.tokens.count, warp & team_size - 1, team_size},
                   sums);
    apply_tensor_scales(p, tile.tokens.expert, sums);
    finish_tile(p, plan, tile, partial, warp, sums);
  }
}
