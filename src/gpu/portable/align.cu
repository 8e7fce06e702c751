// Copies a matrix of any strides into aligned rows. Bound by latency or by memory. It assumes no warp width.
//
// A thread writes one chunk, with zeros beyond the row. Neighbouring threads read neighbouring elements, whichever way
// those lie.
#include "gpu/device/overlap.cuh"
#include "gpu/portable/parameters.h"

template <class Element>
static __global__ void __launch_bounds__(FFN_PORTABLE_THREADS) align(const __grid_constant__ ffn_tidying job) {
  constexpr int COUNT = FFN_TIDY_BYTES / sizeof(Element);
  const uint64_t index = (uint64_t)blockIdx.x * FFN_PORTABLE_THREADS + threadIdx.x;
  const bool has_dense_rows = job.from.column_stride == 1;
  const uint64_t side = has_dense_rows ? (job.columns + COUNT - 1) / COUNT : job.rows;
  const uint64_t along = index % side, across = index / side;
  const int64_t row = has_dense_rows ? across : along, column = (has_dense_rows ? along : across) * COUNT;
  const Element *from = (const Element *)job.from.data + row * job.from.row_stride + column * job.from.column_stride;
  let_next_kernel_start(true);
  wait_for_earlier_kernels();
  if (row >= job.rows || column >= job.columns) return;

  struct alignas(FFN_TIDY_BYTES) chunk {
    Element at[COUNT];
  } own;
  UNROLL
  for (int i = 0; i < COUNT; i++) own.at[i] = column + i < job.columns ? from[i * job.from.column_stride] : 0;
  *(chunk *)((Element *)job.to + row * job.to_stride + column) = own;
}

const void *ffn_align_kernel(ffn_dtype dtype) {
  return (const void *)(dtype == FFN_FLOAT32 ? align<uint32_t> : align<uint16_t>);
}
