// Applies a norm to rows, in place if they are in shared memory.
//
// Each warp adds up a part of a token, and the parts are added in order. Then each thread takes eight columns of every
// token.
#pragma once

#include "gpu/device/held_plan.h"
#include "gpu/device/norm.cuh"
#include "gpu/device/ptx.cuh"

constexpr int HOLDING_THREADS = FFN_HOLDING_WARPS * WARP;

struct held_rows {
  const ffn_norm_view &norm;
  ffn_dtype dtype;
  char *data;
  const char *gain, *bias;
  int pitch, tokens, k;

  // Called by the block's first HOLDING_THREADS. `target` has the same pitch.
  __device__ __forceinline__ void normalize(float *sums, char *target) const {
    const float mean = norm.centres ? mean_over_rows<false>(0, sums + FFN_HELD_TOKENS) : 0;
    scale_rows(mean, factor_for(norm, mean_over_rows<true>(mean, sums)), target);
    sync_some_threads(HOLDING_THREADS);
  }

  // The same for a norm that ffn_can_defer_factor, with a third of the instructions. The factors may be read after the
  // next barrier.
  __device__ __forceinline__ void apply_gain(float *sums, float *factors) const {
    const float variance = mean_of_parts(sums, threadIdx.x < WARP, [&](int token, int first, int stride) INLINED {
      return norm.offset == 0 ? multiply_by_gain<false>(token, first, stride)
                              : multiply_by_gain<true>(token, first, stride);
    });
    if (threadIdx.x < tokens) factors[threadIdx.x] = factor_for(norm, variance);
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

  // Each warp calls add_up(token, its first column, the distance to its next) for its parts, and they are added in
  // order. The result of token i is in lane i, if the warp wants it.
  template <class AddUp>
  __device__ __forceinline__ float mean_of_parts(float *sums, bool is_wanted, AddUp add_up) const {
    const int lane = threadIdx.x % WARP, shift = tokens == 1 ? 3 : tokens == 2 ? 2 : tokens <= 4 ? 1 : 0;
    ROLLED
    for (int part = threadIdx.x / WARP; part < (tokens << shift); part += FFN_HOLDING_WARPS) {
      float sum = add_up(part >> shift, 8 * WARP * (part & ((1 << shift) - 1)), (8 * WARP) << shift);
      UNROLL
      for (int distance = 1; distance < WARP; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
      if (lane == 0) sums[part] = sum;
    }
    sync_some_threads(HOLDING_THREADS);
    if (!is_wanted) return 0;
    float total = 0;
    UNROLL
    for (int i = 0; i < FFN_HOLDING_WARPS; i++)
      if (i < (1 << shift) && lane < tokens) total += sums[(lane << shift) + i];
    return total / (float)k;
  }

  // Of x or of (x - centre)². Lane i gives the centre of token i.
  template <bool SQUARES>
  __device__ __forceinline__ float mean_over_rows(float centres, float *sums) const {
    return mean_of_parts(sums, true, [&](int token, int first, int stride) INLINED {
      const float centre = __shfl_sync(~0U, centres, token);
      eight runs = {};
#pragma unroll 2
      for (int column = first + 8 * (threadIdx.x % WARP); column < k; column += stride) {
        eight x;
        load(dtype, row(token), column, x);
        UNROLL
        for (int i = 0; i < 8; i++) runs[i] = SQUARES ? fmaf(x[i] - centre, x[i] - centre, runs[i]) : runs[i] + x[i];
      }
      return (runs[0] + runs[1] + (runs[2] + runs[3])) + (runs[4] + runs[5] + (runs[6] + runs[7]));
    });
  }

  // Returns the lane's share of the squares of what it replaces. Those of four lanes are on the diagonals of a product.
  template <bool PLUS_ONE>
  __device__ __forceinline__ float multiply_by_gain(int token, int first, int stride) const {
    constexpr int TOGETHER = 2, BYTES = 2;
    const int lane = threadIdx.x % WARP;
    const uint32_t own = BYTES * (first + 8 * lane), step = BYTES * stride,
                   end = shared_address(row(token)) + BYTES * k;
    uint32_t x_at = shared_address(row(token)) + own, gain_at = shared_address(gain) + own;
    float total = 0;
    ROLLED
    for (; first < k; first += TOGETHER * stride, x_at += TOGETHER * step, gain_at += TOGETHER * step) {
      uint4 x[TOGETHER] = {}, gains[TOGETHER] = {};
      UNROLL
      for (int i = 0; i < TOGETHER; i++)
        if (x_at + i * step < end) x[i] = load_shared(x_at + i * step), gains[i] = load_shared(gain_at + i * step);
      float upper[4] = {}, lower[4] = {};
      UNROLL
      for (int i = 0; i < TOGETHER; i++) {
        multiply_16x8<FFN_BFLOAT16>(upper, x[i], x[i].x, x[i].z);
        multiply_16x8<FFN_BFLOAT16>(lower, x[i], x[i].y, x[i].w);
        const auto gained = [&](int j) {
          const uint32_t pair = (&x[i].x)[j], by = (&gains[i].x)[j];
          return PLUS_ONE ? multiply_add_pairs(FFN_BFLOAT16, pair, by, pair) : multiply_pairs(FFN_BFLOAT16, pair, by);
        };
        if (x_at + i * step < end) in_shared<uint4>(x_at + i * step) = {gained(0), gained(1), gained(2), gained(3)};
      }
      total += lane / 4 % 2 ? upper[1] + lower[3] : upper[0] + lower[2];
    }
    return lane / 8 == lane % 4 ? total : 0;
  }

  // Lane i gives the figures of token i.
  __device__ __forceinline__ void scale_rows(float means, float factors, char *target) const {
    ROLLED
    for (int first = 8 * WARP * (threadIdx.x / WARP); first < k; first += 8 * HOLDING_THREADS) {
      const int column = first + 8 * (threadIdx.x % WARP);
      eight gains = {1, 1, 1, 1, 1, 1, 1, 1}, biases = {};
      if (norm.gain.data && column < k) load(norm.gain.dtype, gain, column, gains);
      if (norm.bias.data && column < k) load(norm.bias.dtype, bias, column, biases);
#pragma unroll 2
      for (int token = 0; token < tokens; token++) {
        const float mean = __shfl_sync(~0U, means, token), factor = __shfl_sync(~0U, factors, token);
        if (column >= k) continue;
        eight x;
        load(dtype, row(token), column, x);
        apply_norm(norm, mean, factor, gains, biases, x);
        store(target + token * pitch, column, x);
      }
    }
  }
};
