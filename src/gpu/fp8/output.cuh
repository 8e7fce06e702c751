// What becomes of the FP8 kernel's sums, which have their scales and biases already.
#pragma once

#include "gpu/device/fragments.cuh"
#include "gpu/fp8/loads.cuh"

// A thread's share of a warp's 16 tokens by one half. Of every 8 columns it has two for one token, and the same two for
// the token 8 later.
constexpr int HALF_SUMS = FFN_FP8_HALF / 2, HALF_OCTETS = FFN_FP8_HALF / 8;
using half_sums = float[HALF_SUMS];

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

// Takes one warp's results through its staging, so that they leave as whole lines.
struct warp_output {
  const ffn_product &p;
  char *staging;
  int tokens;        // that the warp has
  uint32_t own_row;  // of out, for token lane % 16

  __device__ uint32_t row_of(int token) const { return __shfl_sync(~0U, own_row, token); }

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

  // A line's columns of all the tokens at a time.
  template <ffn_dtype DTYPE>
  __device__ __forceinline__ void store_lines(const half_sums &values, int column) const {
    constexpr int LINE_COLUMNS = LINE_BYTES / FFN_OPERAND_BYTES;
    const int lane = threadIdx.x % WARP, chunk = lane % LINE_CHUNKS;
    const auto pair = [&](int i) { return narrow_pair(DTYPE, values[i], values[i + 1]); };
    UNROLL
    for (int first = 0; first < FFN_FP8_HALF; first += LINE_COLUMNS) {
      UNROLL
      for (int i = 0; i < LINE_COLUMNS / 16; i++) {
        const int at = first / 2 + 8 * i;
        store_matrices<false>(shared_address(staging) + swizzled_chunk(lane % 16, 2 * i + lane / 16),
                              {pair(at), pair(at + 2), pair(at + 4), pair(at + 6)});
      }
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

  // Any type and alignment, 32 columns at a time.
  __device__ __forceinline__ void store_fours(const half_sums &values, int column) const {
    constexpr int PART = 32, PITCH = PART + 4;
    static_assert(16 * PITCH * sizeof(float) <= FFN_FP8_STAGING);
    const int lane = threadIdx.x % WARP;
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
        void *target = ffn_element(p.out, p.out_dtype, row_of(token) * p.out_stride + own_column);
        if (token < tokens) store_four(p.out_dtype, target, results, p.n - own_column);
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void finish(half_sums (&sums)[2], int column, bool stores_lines) const {
    if (p.paired) apply_gate(p.gate, sums[0], sums[1]);
    if (p.narrow_out.codes) return store_codes(sums[0], column);
    UNROLL
    for (int half = 0; half < 2; half++, column += FFN_FP8_HALF) {
      if (half == 1 && p.paired) return;
      if (!stores_lines)
        store_fours(sums[half], column);
      else if (p.out_dtype == FFN_BFLOAT16)
        store_lines<FFN_BFLOAT16>(sums[half], column);
      else
        store_lines<FFN_FLOAT16>(sums[half], column);
    }
  }
};

// With k split, each block leaves its sums in its ring, as in wgmma/splits.cuh. `rows` are the warp's.
DEVICE void publish_halves(const half_sums (&sums)[2], float *rows) {
  UNROLL
  for (int octet = 0; octet < 2 * HALF_OCTETS; octet++)
    stage_fragment(rows, ffn_wgmma_sums_pitch(FFN_FP8_WIDTH), 0, false, octet,
                   &sums[octet / HALF_OCTETS][octet % HALF_OCTETS * 4]);
}

// Then the cluster's consumer warps take a token each, and so have whole runs. `tiles` has not been started.
DEVICE void finish_splits(const ffn_product &p, const wgmma_memory &memory, wgmma_schedule<false> tiles, int warp,
                          int warps) {
  const int splits = memory.plan.splits, own_column = threadIdx.x % WARP * 4;
  tiles.next();
  sync_cluster();
  ROLLED
  for (int token = warp * splits + tiles.split; token < tiles.tokens.count; token += warps * splits) {
    const uint32_t address = memory.x(0) + (token * ffn_wgmma_sums_pitch(FFN_FP8_WIDTH) + own_column) * sizeof(float);
    four parts[2 * FFN_WGMMA_MAX_SPLITS] = {}, halves[2] = {};
    UNROLL
    for (int i = 0; i < FFN_COUNT(parts); i++)
      if (i / 2 < splits)
        parts[i] =
            load_four_from_block(address + i % 2 * FFN_FP8_HALF * sizeof(float), tiles.member + i / 2 * tiles.pair);
    UNROLL
    for (int i = 0; i < 4 * FFN_COUNT(parts); i++) halves[i / 4 % 2].at[i % 4] += parts[i / 4].at[i % 4];

    const int64_t row = tiles.tokens.first + token, column = tiles.column + own_column;
    if (p.paired) apply_gate(p.gate, halves[0].at, halves[1].at);
    if (p.narrow_out.codes) {
      const auto column_of = [&](int i) { return own_column + i; };
      store_share(p.narrow_out, row, (uint32_t)column,
                  narrow_results(p, halves[0].at, (int)p.n - tiles.column, column_of));
      continue;
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      const int64_t first = column + half * FFN_FP8_HALF;
      if (half == 0 || !p.paired)
        store_four(p.out_dtype, ffn_element(p.out, p.out_dtype, row * p.out_stride + first), halves[half], p.n - first);
    }
  }
}
