// What becomes of the FP8 kernel's sums, which have their scales and biases already.
#pragma once

#include "gpu/device/fragments.cuh"
#include "gpu/fp8/loads.cuh"
#include "gpu/wgmma/passes.cuh"
#include "gpu/wgmma/splits.cuh"

// A thread's share of a warp's 16 tokens by one half. Of every 8 columns it has two for one token, and the same two for
// the token 8 later.
constexpr int HALF_SUMS = FFN_FP8_HALF / 2, HALF_OCTETS = FFN_FP8_HALF / 8;
using half_sums = float[HALF_SUMS];
constexpr int LINE_COLUMNS = LINE_BYTES / FFN_OPERAND_BYTES;

// The hidden layer is rounded to x's type first, so that it makes no difference which kernel narrows it.
template <int COUNT, class ColumnOf>
DEVICE narrow_share<COUNT> narrow_results(const ffn_product &p, float (&values)[COUNT], int existing,
                                          ColumnOf column_of) {
  round_each(p.out_dtype, values);
  if (existing < FFN_E4M3_RUN) {
    UNROLL
    for (int i = 0; i < COUNT; i++) values[i] = column_of(i) < existing ? values[i] : 0;
  }
  return narrow_run(values);
}

DEVICE void add_residual_and_store(const ffn_product &p, int64_t row, int64_t column, four values) {
  if (column >= p.n) return;
  values = add(values, p.beta, p.residual, row, column, p.n - column);
  store_four(p.out_dtype, ffn_element(p.out, p.out_dtype, row * p.out_stride + column), values, p.n - column);
}

// Into the L2 cache, while the tile is multiplied. Two lanes have each row.
DEVICE void prefetch_residual(const ffn_product &p, const ffn_fp8_plan &plan, int64_t row, int first_column) {
  const ffn_addend &residual = p.residual;
  const int end = min(first_column + plan.tiles.tile_outputs, (int)p.n);
  ROLLED
  for (int column = first_column + threadIdx.x % WARP / 16 * LINE_COLUMNS; column < end; column += 2 * LINE_COLUMNS)
    prefetch_line(
        ffn_element(residual.data, residual.dtype, row * residual.row_stride + column * residual.column_stride));
}

// Calls finish(values, column) with the results of each half that has any.
template <int COUNT, class Finish>
DEVICE void activate_halves(const ffn_product &p, const ffn_fp8_plan &plan, float (&first)[COUNT],
                            float (&second)[COUNT], int column, Finish finish) {
  ROLLED
  for (int half = 0;; half++) {
    if (p.paired && is_swiglu(p.gate))
      apply_swiglu(first, second);
    else if (p.activates)
      activate_half(p.gate, p.paired, first, second);
    finish(first, column);
    column += FFN_FP8_HALF;
    if ((half + 1) * FFN_FP8_HALF == plan.tiles.tile_outputs || column >= (int)p.n) return;
    UNROLL
    for (int i = 0; i < COUNT; i++) first[i] = second[i];
  }
}

// Takes one warp's results through its staging, so that they leave as whole lines.
struct warp_output {
  const ffn_product &p;
  char *staging;
  int tokens;        // that the warp has
  uint32_t own_row;  // of out, for token lane % 16

  __device__ uint32_t row_of(int token) const { return __shfl_sync(~0U, own_row, token); }

  // The lane's, among the matrices of 16 columns in the staging.
  __device__ uint32_t square_row(int square) const {
    return shared_address(staging) + swizzled_chunk(threadIdx.x % 16, 2 * square + threadIdx.x % WARP / 16);
  }

  __device__ __forceinline__ void store_codes(const half_sums &values, int column) const {
    const int lane = threadIdx.x % WARP;
    const auto column_of = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
    UNROLL
    for (int upper = 0; upper < 2; upper++) {
      const int token = 8 * upper + lane / 4;
      float run[HALF_SUMS / 2];
      UNROLL
      for (int i = 0; i < FFN_COUNT(run); i++) run[i] = values[i / 2 * 4 + 2 * upper + i % 2];
      const auto share = narrow_results(p, run, (int)p.n - column, column_of);
      UNROLL
      for (int i = 0; i < HALF_OCTETS; i++)
        *(uint16_t *)(staging + swizzled_chunk(token, i / 2) + column_of(i % 2 * 2)) = share.pairs[i];
      const uint32_t row = row_of(token);
      if (token < tokens && lane % 4 == 0) *scale_of_run(p.narrow_out, row, column / FFN_E4M3_RUN) = share.scale;
    }
    __syncwarp();
    UNROLL
    for (int i = 0; i < 4; i++) {
      const int token = 4 * i + lane / LINE_CHUNKS, chunk = lane % LINE_CHUNKS;
      uint8_t *line = p.narrow_out.codes + row_of(token) * p.narrow_out.code_stride + column;
      if (token < tokens) ((uint4 *)line)[chunk] = *(const uint4 *)(staging + swizzled_chunk(token, chunk));
    }
    __syncwarp();
  }

  // Of the type of out. It comes the way that the results leave.
  template <ffn_dtype DTYPE>
  __device__ __forceinline__ void add_residual(half_sums &values, int column) const {
    const int lane = threadIdx.x % WARP, chunk = lane % LINE_CHUNKS;
    uint4 chunks[FFN_FP8_HALF / LINE_COLUMNS][4];
    UNROLL
    for (int i = 0; i < 4 * FFN_COUNT(chunks); i++) {
      const int token = i % 4 * 4 + lane / LINE_CHUNKS,
                own_column = column + i / 4 * LINE_COLUMNS + chunk * FFN_CHUNK_ELEMENTS;
      const uint16_t *source = (const uint16_t *)p.residual.data + row_of(token) * p.residual.row_stride + own_column;
      chunks[i / 4][i % 4] = token < tokens && own_column < (int)p.n ? *(const uint4 *)source : uint4{};
    }
    UNROLL
    for (int line = 0; line < FFN_COUNT(chunks); line++) {
      UNROLL
      for (int i = 0; i < 4; i++)
        *(uint4 *)(staging + swizzled_chunk(4 * i + lane / LINE_CHUNKS, chunk)) = chunks[line][i];
      __syncwarp();
      UNROLL
      for (int i = 0; i < LINE_COLUMNS / 16; i++)
        add_residual_square<DTYPE>(p, load_matrices(square_row(i)), &values[line * LINE_COLUMNS / 2 + 8 * i]);
      __syncwarp();
    }
  }

  // A line's columns of all the tokens at a time.
  template <ffn_dtype DTYPE>
  __device__ __forceinline__ void store_lines(half_sums &values, int column) const {
    if (p.residual.data) add_residual<DTYPE>(values, column);
    const int lane = threadIdx.x % WARP, chunk = lane % LINE_CHUNKS;
    UNROLL
    for (int first = 0; first < FFN_FP8_HALF; first += LINE_COLUMNS) {
      UNROLL
      for (int i = 0; i < LINE_COLUMNS / 16; i++)
        store_matrices<false>(square_row(i), narrow_square<DTYPE>(&values[first / 2 + 8 * i]));
      __syncwarp();
      const int own_column = column + first + chunk * FFN_CHUNK_ELEMENTS;
      UNROLL
      for (int i = 0; i < 4; i++) {
        const int token = 4 * i + lane / LINE_CHUNKS;
        const uint4 results = load_shared(shared_address(staging) + swizzled_chunk(token, chunk));
        uint16_t *target = (uint16_t *)p.out + row_of(token) * p.out_stride + own_column;
        if (token < tokens && own_column < (int)p.n) *(uint4 *)target = results;
      }
      __syncwarp();
    }
  }

  // Any type and alignment, and any residual, 32 columns at a time.
  __device__ __forceinline__ void store_fours(const half_sums &values, int column) const {
    constexpr int PART = 32, PITCH = PART + 4;
    static_assert(16 * PITCH * sizeof(float) <= FFN_FP8_STAGING);
    const int lane = threadIdx.x % WARP;
    for (int first = column + lane / 16 * PART; lane % 16 < tokens && first < min(column + FFN_FP8_HALF, (int)p.n);
         first += 2 * PART)
      prefetch_addend(p.residual, own_row, first);
    ROLLED
    for (int part = 0; part < FFN_FP8_HALF / PART; part++) {
      with_constant<0, FFN_FP8_HALF / PART - 1>(part, [&](auto known) {  // registers cannot be indexed
        UNROLL
        for (int i = 0; i < PART / 8; i++)
          stage_fragment((float *)staging, PITCH, 0, false, i, &values[known.value * PART / 2 + 4 * i]);
      });
      __syncwarp();
      const int own_column = column + part * PART + lane % 8 * 4;
      ROLLED
      for (int token = lane / 8; token < 16; token += 4) {
        const four results = ((const four *)staging)[token * PITCH / 4 + lane % 8];
        const uint32_t row = row_of(token);
        if (token < tokens) add_residual_and_store(p, row, own_column, results);
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void finish(const ffn_fp8_plan &plan, half_sums (&sums)[2], int first_column) const {
    activate_halves(p, plan, sums[0], sums[1], first_column, [&](half_sums &values, int column) INLINED {
      if (p.narrow_out.codes)
        store_codes(values, column);
      else if (!plan.stores_lines)
        store_fours(values, column);
      else if (p.out_dtype == FFN_BFLOAT16)
        store_lines<FFN_BFLOAT16>(values, column);
      else
        store_lines<FFN_FLOAT16>(values, column);
    });
  }
};

template <ffn_dtype DTYPE>
DEVICE void store_chunk(const ffn_product &p, int64_t row, int column, float (&values)[8]) {
  const void *residual = ffn_element(p.residual.data, DTYPE, row * p.residual.row_stride + column);
  if (p.residual.data) add_residual_square<DTYPE>(p, *(const uint4 *)residual, values);
  store_run<DTYPE, 8>(p.out, row * p.out_stride + column, values);
}

// A lane's eight columns of a run of results.
DEVICE void store_eight(const ffn_product &p, const ffn_fp8_plan &plan, int64_t row, int column, float (&values)[8]) {
  if (plan.stores_lines && column < (int)p.n) {
    if (p.out_dtype == FFN_BFLOAT16) return store_chunk<FFN_BFLOAT16>(p, row, column, values);
    return store_chunk<FFN_FLOAT16>(p, row, column, values);
  }
  add_residual_and_store(p, row, column, {{values[0], values[1], values[2], values[3]}});
  add_residual_and_store(p, row, column + 4, {{values[4], values[5], values[6], values[7]}});
}

// Sixteen lanes take a token, and so have whole runs.
DEVICE void finish_runs(const ffn_product &p, const ffn_fp8_plan &plan, const sum_rows &rows, int first_column,
                        consumers team) {
  constexpr int LANES = FFN_FP8_HALF / 8;
  const int offset = team.own() % LANES * 8;
  ROLLED
  for (int first = team.own() / WARP * (WARP / LANES); first < rows.tokens.count; first += team.threads / LANES) {
    const int token = first + team.own() % WARP / LANES;
    const bool exists = token < rows.tokens.count;
    const int64_t row = rows.tokens.first + token;
    float halves[2][8] = {};
    UNROLL
    for (int i = 0; i < 4; i++)
      if (exists && i / 2 < plan.halves)
        load_run<FFN_FLOAT32, 4>(rows.data, token * rows.pitch + i / 2 * FFN_FP8_HALF + offset + i % 2 * 4,
                                 &halves[i / 2][i % 2 * 4]);
    activate_halves(p, plan, halves[0], halves[1], first_column, [&](float(&values)[8], int column) INLINED {
      if (p.narrow_out.codes) {
        const auto share = narrow_results(p, values, (int)p.n - column, [&](int i) { return offset + i; });
        if (exists) store_share(p.narrow_out, row, column + offset, share);
      } else if (exists) {
        store_eight(p, plan, row, column + offset, values);
      }
    });
  }
}

// Called by every consumer warp. See wgmma/splits.cuh.
DEVICE void finish_splits(const ffn_product &p, const ffn_fp8_plan &plan, const wgmma_memory &memory,
                          const wgmma_schedule<false> &tiles, const half_sums (&sums)[2], int warp) {
  constexpr consumers TEAM = {FFN_FP8_THREADS - WARPGROUP};
  const int width = plan.halves * FFN_FP8_HALF;
  const sum_rows rows = {(float *)memory.base, ffn_wgmma_sums_pitch(width, false), tiles.tokens};
  const sum_rows share = share_of_split(rows, plan.tiles, tiles);
  TEAM.sync();  // the ring is free
  UNROLL
  for (int half = 0; half < 2; half++) {
    if (half == plan.halves || 16 * warp >= tiles.tokens.count) break;
    UNROLL
    for (int octet = 0; octet < HALF_OCTETS; octet++)
      stage_fragment(rows.data + 16 * warp * rows.pitch, rows.pitch, 0, false, half * HALF_OCTETS + octet,
                     &sums[half][4 * octet]);
  }
  add_splits(share, plan.tiles, tiles, TEAM);
  TEAM.sync();
  finish_runs(p, plan, share, tiles.column, TEAM);
  wait_for_cluster();
}
