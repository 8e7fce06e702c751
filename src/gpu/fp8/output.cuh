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

DEVICE void add_residual_and_store(const ffn_product &p, int64_t row, int64_t column, four values) {
  if (column >= p.n) return;
  values = add(values, p.beta, p.residual, row, column, p.n - column);
  store_four(p.out_dtype, ffn_element(p.out, p.out_dtype, row * p.out_stride + column), values, p.n - column);
}

// Calls finish(values, column) with the results of each half that has any.
template <int COUNT, class Finish>
DEVICE void activate_halves(const ffn_product &p, float (&first)[COUNT], float (&second)[COUNT], int column,
                            Finish finish) {
  ROLLED
  for (int half = 0;; half++) {
    if (p.paired && is_swiglu(p.gate))
      apply_swiglu(first, second);
    else if (p.activates)
      activate_half(p.gate, p.paired, first, second);
    finish(first, column);
    column += FFN_FP8_HALF;
    if (p.paired || half == 1 || column >= (int)p.n) return;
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

  __device__ __forceinline__ void finish(half_sums (&sums)[2], int first_column, bool stores_lines) const {
    activate_halves(p, sums[0], sums[1], first_column, [&](const half_sums &values, int column) INLINED {
      if (p.narrow_out.codes)
        store_codes(values, column);
      else if (!stores_lines)
        store_fours(values, column);
      else if (p.out_dtype == FFN_BFLOAT16)
        store_lines<FFN_BFLOAT16>(values, column);
      else
        store_lines<FFN_FLOAT16>(values, column);
    });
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

    const int64_t row = tiles.tokens.first + token;
    activate_halves(p, halves[0].at, halves[1].at, tiles.column, [&](float(&values)[4], int column) INLINED {
      if (!p.narrow_out.codes) return add_residual_and_store(p, row, column + own_column, halves[0]);
      const auto column_of = [&](int i) { return own_column + i; };
      store_share(p.narrow_out, row, column + own_column, narrow_results(p, values, (int)p.n - column, column_of));
    });
  }
}
