#include <math.h>

#include "bench/limits.h"
#include "gpu/device/elements.cuh"
#ifndef __HIP__
#include "gpu/device/ptx_wgmma.cuh"
#endif
extern "C" {
#include "harness/buffer.h"
}

constexpr int THREADS = 256, LOADS = 4, ROUNDS = 2048, CHAINS = 16;

// Chips draw less power on regular data, and then run faster than they would on a model.
DEVICE uint32_t scrambled(uint32_t index) {
  index *= 2654435761U;
  return (index ^ index >> 15) * 2246822519U & 0xbfffbfff;
}

static __global__ void fill(uint32_t *data) {
  const size_t i = (size_t)blockIdx.x * THREADS + threadIdx.x;
  data[i] = scrambled(i);
}

__device__ float sink;  // keeps results alive

static __global__ void read_all(const uint4 *data) {
  uint4 values[LOADS];
  UNROLL
  for (int i = 0; i < LOADS; i++) values[i] = __ldg(data + ((size_t)blockIdx.x * LOADS + i) * THREADS + threadIdx.x);
  uint32_t sum = 0;
  UNROLL
  for (int i = 0; i < LOADS; i++) sum += values[i].x + values[i].y + values[i].z + values[i].w;
  if (sum == 1) sink = 1;
}

static __global__ void fma_loop(float factor) {
  float sums[CHAINS], total = 0;
  UNROLL
  for (int i = 0; i < CHAINS; i++) sums[i] = threadIdx.x + i;
#pragma unroll 16
  for (int round = 0; round < ROUNDS; round++) {
    UNROLL
    for (int i = 0; i < CHAINS; i++) sums[i] = fmaf(sums[i], factor, 1);
  }
  UNROLL
  for (int i = 0; i < CHAINS; i++) total += sums[i];
  if (total == 1) sink = 1;
}

#ifndef __HIP__
static __global__ void mma_loop() {
#if __CUDA_ARCH__ >= 800
  const uint32_t seed = 4 * threadIdx.x;
  const uint4 operand = {scrambled(seed), scrambled(seed + 1), scrambled(seed + 2), scrambled(seed + 3)};
  float sums[CHAINS][4] = {}, total = 0;
  UNROLL
  for (int i = 0; i < CHAINS; i++) sums[i][0] = i;
  for (int round = 0; round < ROUNDS; round++) {
    UNROLL
    for (int i = 0; i < CHAINS; i++) multiply_16x8<FFN_FLOAT16>(sums[i], operand, operand.y, operand.z);
  }
  UNROLL
  for (int i = 0; i < CHAINS; i++) total += sums[i][0];
  if (total == 1) sink = 1;
#endif
}

static __global__ void __launch_bounds__(THREADS) wgmma_loop() {
#if __CUDA_ARCH__ == 900
  __shared__ alignas(1024) uint32_t operand[256 * 32];
  for (int i = threadIdx.x; i < FFN_COUNT(operand); i += THREADS) operand[i] = scrambled(i);
  fence_before_async_use();
  __syncthreads();
  const uint64_t lines = wgmma_descriptor(shared_address(operand));
  float sums[128] = {};
  for (int round = 0; round < ROUNDS; round += 4) {
    wgmma_begin();
    UNROLL
    for (int i = 0; i < 4; i++) wgmma<FFN_FLOAT16, 256, false, false>(sums, lines + 2 * i, lines + 2 * i, 1);
    wgmma_commit();
    wgmma_wait<1>();
  }
  wgmma_wait<0>();
  pin_registers(sums);
  if (sums[0] == 1) sink = 1;
#endif
}
#endif

template <class Launch>
static double best_rate(double amount, int launches, Launch launch) {
  cudaEvent_t start, end;
  cuda_or_die(cudaEventCreate(&start));
  cuda_or_die(cudaEventCreate(&end));
  double best = 0;
  for (int run = 0; run < 5; run++) {
    float milliseconds = 0;
    cuda_or_die(cudaEventRecord(start));
    for (int i = 0; i < launches; i++) launch();
    cuda_or_die(cudaGetLastError());
    cuda_or_die(cudaEventRecord(end));
    cuda_or_die(cudaEventSynchronize(end));
    cuda_or_die(cudaEventElapsedTime(&milliseconds, start, end));
    best = fmax(best, amount * launches / milliseconds * 1e3);
  }
  cuda_or_die(cudaEventDestroy(start));
  cuda_or_die(cudaEventDestroy(end));
  return best;
}

double gpu_read_limit(void) {
  constexpr size_t BYTES = size_t{2} << 30;
  uint32_t *data = nullptr;
  cuda_or_die(cudaMalloc(&data, BYTES));
  fill<<<BYTES / sizeof *data / THREADS, THREADS>>>(data);
  const double rate =
      best_rate(BYTES, 8, [&] { read_all<<<BYTES / sizeof(uint4) / THREADS / LOADS, THREADS>>>((const uint4 *)data); });
  cuda_or_die(cudaFree(data));
  return rate;
}

double gpu_arithmetic_limit(int multiprocessors, ffn_tier tier, ffn_dtype dtype) {
  const int blocks = 4 * multiprocessors;
  const double steps = 2.0 * blocks * THREADS * ROUNDS;  // two operations for each multiply-add
#ifndef __HIP__
  if (tier == FFN_TIER_SM80 && dtype != FFN_FLOAT32)
    return best_rate(steps * CHAINS * 16 * 8 * 16 / WARP, 2, [&] { mma_loop<<<blocks, THREADS>>>(); });
  if (tier == FFN_TIER_SM90 && dtype != FFN_FLOAT32)
    return best_rate(steps * 64 * 256 * 16 / WARPGROUP, 2, [&] { wgmma_loop<<<blocks, THREADS>>>(); });
#endif
  return best_rate(steps * CHAINS, 4, [&] { fma_loop<<<blocks, THREADS>>>(0.5F); });
}
