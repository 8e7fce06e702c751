// The quick end of a block of four warpgroups. Nothing overlaps it, so it is bound by latency. One pass adds up the
// phases or the splits and finishes them, with the bits of finish_decoded_tile.
#pragma once

#include "gpu/wgmma/decoding_output.cuh"

// A thread's results: the same four columns of both halves, for two tokens at a time.
template <ffn_dtype DTYPE>
class plain_fours {
 public:
  __device__ plain_fours(const ffn_product &p, const sum_rows &rows, int first_column, int half_shift, consumers team)
      : p(p),
        rows(rows),
        half_width(1 << half_shift),
        apart(4 * team.threads >> half_shift),
        offset(4 * team.own() & (half_width - 1)),
        column(first_column + offset),
        token(4 * team.own() >> half_shift) {}

  // Of copy_of(place, 0) + copy_of(place, 1) + ...
  template <class CopyOf>
  __device__ __forceinline__ void finish_all(int copies, CopyOf copy_of) {
    ROLLED
    for (; token < rows.tokens.count; token += TOKENS * apart) {
      uint2 residuals[TOKENS][2] = {};
      if (p.residual.data) load_residuals(residuals);
      const float *place = rows.data + token * rows.pitch + offset;
      fours sums;
      load(copy_of(place, 0), sums);
      ROLLED
      for (int copy = 1; copy < copies; copy++) add(copy_of(place, copy), sums);
      UNROLL
      for (int i = 0; i < TOKENS; i++)
        if (has_token(i)) finish(i, sums[i], residuals[i]);
    }
  }

 private:
  static constexpr int TOKENS = 2;
  using fours = four[TOKENS][2];
  const ffn_product &p;
  const sum_rows &rows;
  const int half_width, apart, offset, column;
  int token;

  __device__ int column_of(int half) const { return column + half * half_width; }
  __device__ uint32_t row_of(int i) const { return (uint32_t)rows.tokens.first + token + i * apart; }
  __device__ bool has_token(int i) const { return i == 0 || token + i * apart < rows.tokens.count; }
  __device__ bool has_half(int half) const { return column_of(half) < (int)p.n; }

  __device__ __forceinline__ void load_residuals(uint2 (&residuals)[TOKENS][2]) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      const matrix_column residual = residual_column(p, column_of(half));
      UNROLL
      for (int i = 0; i < TOKENS; i++)
        if (has_token(i) && has_half(half)) residuals[i][half] = *residual.at<uint2>(row_of(i));
    }
  }

  // A token that does not exist repeats the first.
  __device__ __forceinline__ void load(const float *place, fours &parts) const {
    UNROLL
    for (int i = 0; i < TOKENS; i++) {
      const float *row = place + (has_token(i) ? i * apart * rows.pitch : 0);
      parts[i][0] = *(const four *)row;
      parts[i][1] = *(const four *)(row + half_width);
    }
  }

  __device__ __forceinline__ void add(const float *place, fours &sums) const {
    fours parts;
    load(place, parts);
    UNROLL
    for (int i = 0; i < 8 * TOKENS; i++) sums[i / 8][i / 4 % 2].at[i % 4] += parts[i / 8][i / 4 % 2].at[i % 4];
  }

  __device__ __forceinline__ void finish(int i, four (&halves)[2], const uint2 (&residuals)[2]) const {
    if (p.paired) apply_swiglu(halves[0].at, halves[1].at);
    UNROLL
    for (int half = 0; half < 2; half++) {
      if (p.residual.data) {
        add_residual_pair<DTYPE>(p, residuals[half].x, halves[half].at);
        add_residual_pair<DTYPE>(p, residuals[half].y, halves[half].at + 2);
      }
      const matrix_column out(p.out, p.out_stride, column_of(half));
      if (has_half(half) && (half == 0 || !p.paired)) store_aligned_four(DTYPE, out.at<uint2>(row_of(i)), halves[half]);
    }
  }
};

// With splits, the block must then wait_for_cluster before it exits.
template <ffn_dtype DTYPE, int COUNT, class Schedule>
DEVICE void finish_plain_tile(const ffn_product &p, const wgmma_memory &memory, const ffn_decoding_plan &own,
                              Schedule &tiles, consumers team, const float (&sums)[COUNT], float2 factors) {
  const ffn_wgmma_plan &plan = memory.plan;
  const int pitch = ffn_wgmma_sums_pitch(2 << own.half_shift, true), plane = own.round_tokens * pitch;
  float *const data = (float *)memory.base;
  const warp_rows place(own, team.own() / WARP);
  team.sync();  // the ring is free
  publish_tokens(sums, factors, tiles.tokens.count, data + place.phase * plane + place.in_tile, pitch);

  tiles.read_tile();
  const sum_rows rows = {data, pitch, {tiles.tokens.first, tiles.tokens.count}};
  const auto in_phase = [&](const float *first, int phase) { return first + phase * plane; };
  if (plan.splits == 1) {
    team.sync();
    return plain_fours<DTYPE>(p, rows, tiles.column, own.half_shift, team).finish_all(own.phases, in_phase);
  }
  if (own.phases > 1) {
    team.sync();
    add_copies<2>(rows, own.phases, team, [&](int phase) { return in_phase(data, phase); });
  }
  const sum_rows share = share_of_split(rows, plan, tiles);
  share_with_cluster();
  plain_fours<DTYPE>(p, share, tiles.column, own.half_shift, team).finish_all(plan.splits, pointer_in_block);
  __syncwarp();
  arrive_at_cluster();  // every sum that was loaded has been stored, so this needs no fence
}
