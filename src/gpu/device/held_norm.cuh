// Applies a norm to rows in shared memory, in place.
//
// Each warp adds up a part of a token, and the parts are added in order. Then each thread takes eight columns of every
// token.
#pragma once

#include "gpu/device/held_x.h"
#include "gpu/device/norm.cuh"
#include "gpu/device/ptx.cuh"

constexpr int HOLDING_THREADS = FFN_HOLDING_WARPS * WARP;

struct held_rows {
  const ffn_norm_view &norm;
  ffn_dtype dtype;
  char *data;
  const char *gain, *bias;
  int pitch, tokens, k;

  // Called by the block's first HOLDING_THREADS.
  __device__ __forceinline__ void normalize(float *sums) const {
    const float mean = norm.centres ? mean_over_rows<false>(0, sums + FFN_HELD_TOKENS) : 0;
    scale_rows(mean, factor_for(norm, mean_over_rows<true>(mean, sums)));
    sync_some_threads(HOLDING_THREADS);
  }

 private:
  using eight = float[8];

  __device__ char *row(int token) const { return data + token * pitch; }

  DEVICE void load(ffn_dtype type, const char *row, int column, eight &values) {
    if (type == FFN_BFLOAT16) return load_run<FFN_BFLOAT16, 8>(row, column, values);
    if (type == FFN_FLOAT16) return load_run<FFN_FLOAT16, 8>(row, column, values);
    load_run<FFN_FLOAT32, 4>(row, column, values);
    load_run<FFN_FLOAT32, 4>(row, column + 4, values + 4);
  }

  __device__ void store(char *row, int column, const eight &values) const {
    if (dtype == FFN_BFLOAT16) return store_run<FFN_BFLOAT16, 8>(row, column, values);
    if (dtype == FFN_FLOAT16) return store_run<FFN_FLOAT16, 8>(row, column, values);
    store_run<FFN_FLOAT32, 4>(row, column, values);
    store_run<FFN_FLOAT32, 4>(row, column + 4, values + 4);
  }

  // Of x or of (x - centre)². Lane i gives the centre of token i, and gets its result.
  template <bool SQUARES>
  __device__ __forceinline__ float mean_over_rows(float centres, float *sums) const {
    constexpr int TOGETHER = 2;  // loads that are under way
    const int lane = threadIdx.x % WARP, shift = tokens == 1 ? 3 : tokens == 2 ? 2 : tokens <= 4 ? 1 : 0;
    const int stride = 8 * WARP << shift;
    ROLLED
    for (int part = threadIdx.x / WARP; part < tokens << shift; part += FFN_HOLDING_WARPS) {
      const float centre = __shfl_sync(~0U, centres, part >> shift);
      eight runs = {};
      ROLLED
      for (int column = 8 * ((part & (1 << shift) - 1) * WARP + lane); column < k; column += TOGETHER * stride) {
        eight x[TOGETHER];
        UNROLL
        for (int i = 0; i < TOGETHER; i++) load(dtype, row(part >> shift), min(column + i * stride, k - 8), x[i]);
        UNROLL
        for (int i = 0; i < 8 * TOGETHER; i++) {
          const float value = x[i / 8][i % 8] - centre;
          if (column + i / 8 * stride < k)
            runs[i % 8] = SQUARES ? fmaf(value, value, runs[i % 8]) : runs[i % 8] + value;
        }
      }
      float sum = (runs[0] + runs[1] + (runs[2] + runs[3])) + (runs[4] + runs[5] + (runs[6] + runs[7]));
      UNROLL
      for (int distance = 1; distance < WARP; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
      if (lane == 0) sums[part] = sum;
    }
    sync_some_threads(HOLDING_THREADS);
    float total = 0;
    UNROLL
    for (int i = 0; i < FFN_HOLDING_WARPS; i++)
      if (i < 1 << shift && lane < tokens) total += sums[(lane << shift) + i];
    return total / (float)k;
  }

  // Lane i gives the figures of token i. An odd last token is done twice, alike.
  __device__ __forceinline__ void scale_rows(float means, float factors) const {
    ffn_norm_view known = norm;
    known.step_dtype = norm.step_dtype == FFN_FLOAT32 ? FFN_FLOAT32 : dtype;
    ROLLED
    for (int first = 8 * WARP * (threadIdx.x / WARP); first < k; first += 8 * HOLDING_THREADS) {
      const int column = first + 8 * (threadIdx.x % WARP);
      eight gains = {1, 1, 1, 1, 1, 1, 1, 1}, biases = {};
      if (norm.gain.data && column < k) load(norm.gain.dtype, gain, column, gains);
      if (norm.bias.data && column < k) load(norm.bias.dtype, bias, column, biases);
      ROLLED
      for (int token = 0; token < tokens; token += 2) {
        const int pair[] = {token, min(token + 1, tokens - 1)};
        eight x[2] = {};
        UNROLL
        for (int i = 0; i < 2; i++)
          if (column < k) load(dtype, row(pair[i]), column, x[i]);
        UNROLL
        for (int i = 0; i < 2; i++)
          apply_norm(known, __shfl_sync(~0U, means, pair[i]), __shfl_sync(~0U, factors, pair[i]), gains, biases, x[i]);
        UNROLL
        for (int i = 0; i < 2; i++)
          if (column < k) store(row(pair[i]), column, x[i]);
      }
    }
  }
};
