// Copies a 16-bit x of any strides into aligned rows, on any GPU. A thread takes one element.
#include "gpu/device/elements.cuh"
#include "gpu/portable/parameters.h"

static __global__ void __launch_bounds__(FFN_PORTABLE_THREADS) tidy(const ffn_tidying job) {
  const int64_t index = (int64_t)blockIdx.x * FFN_PORTABLE_THREADS + threadIdx.x;
  const int64_t row = index / job.columns, column = index % job.columns;
  if (row >= job.rows) return;
  ((uint16_t *)job.to)[row * job.to_stride + column] = *(const uint16_t *)address_of_16_bits(job.from, row, column);
}

const void *ffn_tidy_kernel(void) { return (const void *)tidy; }
