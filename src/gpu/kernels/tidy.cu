// Copies a 16-bit x of any strides into aligned rows, on any GPU. A thread takes one element.
#include "gpu/elements.cuh"
#include "gpu/kernels/portable.h"

static __global__ void __launch_bounds__(FFN_PORTABLE_THREADS)
    tidy(const ffn_operand from, const int64_t rows, const int64_t columns, uint16_t *to) {
  const int64_t index = (int64_t)blockIdx.x * FFN_PORTABLE_THREADS + threadIdx.x, row = index / columns,
                column = index % columns;
  if (row < rows)
    to[row * ffn_round_up(columns, 8) + column] = *(const uint16_t *)address_in(FFN_FLOAT16, from, row, column);
}

const void *ffn_tidy_kernel(void) { return (const void *)tidy; }
