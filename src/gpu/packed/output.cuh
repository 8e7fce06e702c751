// What becomes of the packed kernel's sums. Those of a team's warps meet in shared memory, eight tokens at a time.
#pragma once

#include "gpu/device/held_x.cuh"
#include "gpu/device/single_output.cuh"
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

// Of the gate and of any up. `sums` is the first warp's.
DEVICE float2 add_team(const ffn_product &p, const ffn_packed_plan &plan, const float *sums, int token) {
  float2 parts[FFN_PACKED_CONSUMERS] = {}, total = {};
  UNROLL
  for (int warp = 0; warp < FFN_PACKED_CONSUMERS; warp++) {
    if (warp < 1 << plan.team_shift) parts[warp].x = sums[2 * warp * FFN_PACKED_TEAM_ROWS];
    if (warp < 1 << plan.team_shift && p.paired) parts[warp].y = sums[(2 * warp + 1) * FFN_PACKED_TEAM_ROWS];
  }
  const float factor = deferred_factor(plan.held, token);
  UNROLL
  for (const float2 part : parts) total = {total.x + part.x, total.y + part.y};
  return {total.x * factor, total.y * factor};
}

// The output that a thread takes first, if they are taken singly. Its others are of the same column.
struct first_output {
  int token, place;  // the second among the partial sums
  uint32_t column;
  bool has_column;

  // Of a token's outputs in the widest tile.
  DEVICE int width_shift(const ffn_product &p, const ffn_packed_plan &plan) { return 4 + plan.teams_shift + !p.paired; }

  __device__ __forceinline__ first_output(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile) {
    constexpr uint32_t HALF = FFN_PACKED_TEAM_ROWS;
    const uint32_t half = p.paired ? 0 : (threadIdx.x >> (4 + plan.teams_shift)) & 1;
    const uint32_t in_half = threadIdx.x & ((HALF << plan.teams_shift) - 1);
    const uint32_t first_warp = in_half / HALF << plan.team_shift;
    token = threadIdx.x >> width_shift(p, plan);
    place = token * FFN_PACKED_PARTIAL_PITCH + (2 * first_warp + half) * HALF + in_half % HALF;
    column = tile.weights.first_row(p, half) + in_half;
    has_column = (int)in_half < tile.weights.rows(p, half);
  }
};

// Made by each consumer before a tile's main loop. Where a thread has only a few outputs, it takes them singly, which
// ends the kernel soonest.
template <ffn_dtype DTYPE>
class packed_output {
 public:
  __device__ __forceinline__ packed_output(const ffn_product &p, const ffn_packed_plan &plan, const packed_tile &tile)
      : p(p), plan(plan), tile(tile), output(p, plan.is_plain) {
    const first_output first(p, plan, tile);
    if (!first.has_column || first.token >= min(tile.tokens.count, 8)) return;
    place = first.place;
    column = first.column;
    output.prepare(tile.tokens, first.token, column);
  }

  template <int COUNT>
  __device__ __forceinline__ void finish(float (&sums)[2][COUNT], float *partial, int warp, bool is_first_tile) {
    const int shift = first_output::width_shift(p, plan);
    ROLLED
    for (int octet = 0; 8 * octet < (COUNT == 4 ? 1 : tile.tokens.count); octet++) {
      const int tokens = min(tile.tokens.count - 8 * octet, 8);
      if (octet > 0 || !is_first_tile) sync_some_threads(CONSUMER_THREADS);  // the previous sums have been read
      park_octet(sums, tokens, partial + warp * 2 * FFN_PACKED_TEAM_ROWS);
      sync_some_threads(CONSUMER_THREADS);
      if (tokens << shift > plan.most_singly * CONSUMER_THREADS)
        finish_own_fours(p, plan, tile, octet, partial);
      else if (place >= 0)
        finish_singly(partial, octet, tokens, CONSUMER_THREADS >> shift);
    }
  }

 private:
  const ffn_product &p;
  const ffn_packed_plan &plan;
  const packed_tile &tile;
  single_output<DTYPE> output;
  int place = -1;
  uint32_t column = 0;

  __device__ __forceinline__ void finish_singly(const float *partial, int octet, int tokens, int apart) {
    int token = 8 * octet + (uint32_t)place / FFN_PACKED_PARTIAL_PITCH;
    const int end = 8 * octet + tokens;
    const float *sums = partial + place;
    const auto finish_token = [&]() INLINED {
      output.finish(tile.tokens, token, column, add_team(p, plan, sums, token));
      token += apart;
      sums += apart * FFN_PACKED_PARTIAL_PITCH;
    };
    if (octet == 0) finish_token();  // ahead of the loop, whose preparations would delay it
    ROLLED
    while (token < end) {
      output.move_to(tile.tokens, token, column);
      finish_token();
    }
  }
};
