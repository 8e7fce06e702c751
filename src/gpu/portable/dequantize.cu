// Writes out a weight of any format, on any GPU. A thread decodes one element at a time, in the order they are stored.
#include "gpu/device/decode.cuh"
#include "gpu/portable/parameters.h"

static __global__ void __launch_bounds__(FFN_PORTABLE_THREADS) dequantize(const __grid_constant__ ffn_decoding job) {
  const int64_t count = job.experts * job.n * job.k, threads = (int64_t)gridDim.x * FFN_PORTABLE_THREADS;
  ROLLED
  for (int64_t i = (int64_t)blockIdx.x * FFN_PORTABLE_THREADS + threadIdx.x; i < count; i += threads) {
    const int64_t out_row = i / job.k;
    const ffn_place at = {(int32_t)(out_row / job.n), out_row % job.n, i % job.k};
    const int64_t out_column = ffn_input_of(&job.weight, at.expert, at.column, job.k);
    store_element(job.out_dtype, job.out, out_row * job.out_stride + out_column, weight_at(job.weight, at));
  }
}

const void *ffn_dequantize_kernel(void) { return (const void *)dequantize; }
