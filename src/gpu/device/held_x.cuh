// Brings all of x into shared memory and applies its norm. Bound by latency, so everything is asked for at once.
//
// Each warp adds up a part of a token, and the parts are added in order. Then each thread takes eight columns of every
// token.
#pragma once

#include "gpu/device/held_x.h"
#include "gpu/device/norm.cuh"
#include "gpu/device/ptx.cuh"

class x_holder {
  static constexpr int THREADS = FFN_HOLDING_WARPS * WARP;
  using eight = float[8];

 public:
  // `dtype` is that of x, where it is known at compile time.
  __device__ x_holder(const ffn_product &p, const ffn_held_x &held, char *shared, ffn_dtype dtype)
      : p(p), held(held), shared(shared), dtype(dtype), tokens((int)p.m), k((int)p.k) {}

  // Called by the block's first THREADS, before the earlier kernels have ended.
  __device__ __forceinline__ void run() const {
    const ffn_norm_view &norm = p.norm;
    if (threadIdx.x == 0 && norm.gain.data) prefetch_bulk(norm.gain.data, k * ffn_dtype_bytes(norm.gain.dtype));
    if (threadIdx.x == 0 && norm.bias.data) prefetch_bulk(norm.bias.data, k * ffn_dtype_bytes(norm.bias.dtype));
    wait_for_earlier_kernels();
    ROLLED
    for (int i = 0; i < FFN_HELD_TOKENS; i += tokens == 1 ? FFN_HELD_TOKENS : 1) {
      const int token =
          tokens == 1 ? 0 : (i + blockIdx.x) % FFN_HELD_TOKENS;  // or all blocks would want the same lines
      if (token < tokens) fetch(row(token), address_in(dtype, p.x, token, 0), dtype);
    }
    if (norm.gain.data) fetch(shared + held.gain, norm.gain.data, norm.gain.dtype);
    if (norm.bias.data) fetch(shared + held.bias, norm.bias.data, norm.bias.dtype);
    commit_copies();
    wait_for_copies<0>();
    sync_some_threads(THREADS);

    float *sums = (float *)(shared + held.sums);
    const float mean = norm.centres ? mean_over_rows<false>(0, sums + FFN_HELD_TOKENS) : 0;
    normalize_rows(mean, factor_for(norm, mean_over_rows<true>(mean, sums)));
    sync_some_threads(THREADS);
    keep_a_copy();
  }

 private:
  const ffn_product &p;
  const ffn_held_x &held;
  char *shared;
  ffn_dtype dtype;
  int tokens, k;

  __device__ char *row(int token) const { return shared + held.rows + token * held.pitch; }

  __device__ void fetch(char *to, const void *from, ffn_dtype type) const {
    ROLLED
    for (int at = threadIdx.x * FFN_CHUNK_BYTES; at < k * (int)ffn_dtype_bytes(type); at += THREADS * FFN_CHUNK_BYTES)
      copy_async(shared_address(to + at), (const char *)from + at, FFN_CHUNK_BYTES);
  }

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
    const int lane = threadIdx.x % WARP, shift = tokens == 1 ? 3 : tokens == 2 ? 2 : tokens <= 4 ? 1 : 0;
    ROLLED
    for (int part = threadIdx.x / WARP; part < tokens << shift; part += FFN_HOLDING_WARPS) {
      const float centre = __shfl_sync(~0U, centres, part >> shift);
      eight runs = {};
#pragma unroll 2
      for (int column = 8 * ((part & (1 << shift) - 1) * WARP + lane); column < k; column += 8 * WARP << shift) {
        eight x;
        load(dtype, row(part >> shift), column, x);
        UNROLL
        for (int i = 0; i < 8; i++) runs[i] = SQUARES ? fmaf(x[i] - centre, x[i] - centre, runs[i]) : runs[i] + x[i];
      }
      float sum = (runs[0] + runs[1] + (runs[2] + runs[3])) + (runs[4] + runs[5] + (runs[6] + runs[7]));
      UNROLL
      for (int distance = 1; distance < WARP; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
      if (lane == 0) sums[part] = sum;
    }
    sync_some_threads(THREADS);
    float total = 0;
    UNROLL
    for (int i = 0; i < FFN_HOLDING_WARPS; i++)
      if (i < 1 << shift && lane < tokens) total += sums[(lane << shift) + i];
    return total / (float)k;
  }

  // Lane i gives the figures of token i.
  __device__ __forceinline__ void normalize_rows(float means, float factors) const {
    const ffn_norm_view &norm = p.norm;
    ROLLED
    for (int first = 8 * WARP * (threadIdx.x / WARP); first < k; first += 8 * THREADS) {
      const int column = first + 8 * (threadIdx.x % WARP);
      eight gains = {1, 1, 1, 1, 1, 1, 1, 1}, biases = {};
      if (norm.gain.data && column < k) load(norm.gain.dtype, shared + held.gain, column, gains);
      if (norm.bias.data && column < k) load(norm.bias.dtype, shared + held.bias, column, biases);
#pragma unroll 2
      for (int token = 0; token < tokens; token++) {
        const float mean = __shfl_sync(~0U, means, token), factor = __shfl_sync(~0U, factors, token);
        if (column >= k) continue;
        eight x;
        load(dtype, row(token), column, x);
        apply_norm(norm, mean, factor, gains, biases, x);
        store(row(token), column, x);
      }
    }
  }

  __device__ __forceinline__ void keep_a_copy() const {
    const int chunks = k * (int)ffn_dtype_bytes(dtype) / FFN_CHUNK_BYTES;
    ROLLED
    for (int token = blockIdx.x; token < tokens; token += gridDim.x) {
      ROLLED
      for (int i = threadIdx.x; i < chunks; i += THREADS)
        ((uint4 *)p.normalized_x)[token * chunks + i] = ((const uint4 *)row(token))[i];
    }
  }
};
