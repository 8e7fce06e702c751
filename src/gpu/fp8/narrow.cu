// Rounds a 16-bit x to E4M3, perhaps after a norm. Bound by memory or, with few rows, by latency.
//
// Sixteen lanes take a run, each with one chunk of it. A thread has a batch of chunks under way at once, so that a
// small x needs few blocks, and leaves the multiprocessors to the product that follows.
#include "gpu/fp8/parameters.h"
#include "gpu/fp8/runs.cuh"
#include "gpu/portable/normalize.cuh"

// Zeros beyond the end of x.
DEVICE uint4 load_chunk(const ffn_narrowing &job, uint32_t row, uint32_t column) {
  const int64_t count = row < job.rows ? job.columns - column : 0;
  const uint16_t *source = (const uint16_t *)address_of_16_bits(job.from, row, column);
  if (count >= FFN_CHUNK_ELEMENTS && job.from.column_stride == 1 && (uintptr_t)source % FFN_CHUNK_BYTES == 0)
    return *(const uint4 *)source;
  uint32_t words[4] = {};
  UNROLL
  for (int i = 0; i < FFN_CHUNK_ELEMENTS; i++)
    if (i < count) words[i / 2] |= (uint32_t)source[i * job.from.column_stride] << i % 2 * 16;
  return {words[0], words[1], words[2], words[3]};
}

template <ffn_dtype DTYPE>
static __global__ void __launch_bounds__(FFN_NARROW_THREADS) narrow(const __grid_constant__ ffn_narrowing job) {
  constexpr int BLOCK_COLUMNS = FFN_NARROW_THREADS * FFN_CHUNK_ELEMENTS;
  let_next_kernel_start(true);
  const uint32_t width = (uint32_t)job.to.code_stride;
  const uint64_t start = (uint64_t)blockIdx.x * FFN_NARROW_BATCH * BLOCK_COLUMNS;
  const uint32_t first_row = (uint32_t)(start / width), first_column = (uint32_t)(start - (uint64_t)first_row * width);
  uint32_t rows[FFN_NARROW_BATCH], columns[FFN_NARROW_BATCH];
  UNROLL
  for (int i = 0; i < FFN_NARROW_BATCH; i++) {
    const uint32_t offset = first_column + i * BLOCK_COLUMNS + threadIdx.x * FFN_CHUNK_ELEMENTS;
    rows[i] = first_row + offset / width;
    columns[i] = offset % width;
  }

  if (!job.settled) wait_for_earlier_kernels();
  uint4 chunks[FFN_NARROW_BATCH];
  UNROLL
  for (int i = 0; i < FFN_NARROW_BATCH; i++) chunks[i] = load_chunk(job, rows[i], columns[i]);
  UNROLL
  for (int i = 0; i < FFN_NARROW_BATCH; i++) {
    float values[FFN_CHUNK_ELEMENTS];
    load_run<DTYPE, FFN_CHUNK_ELEMENTS>(&chunks[i], 0, values);
    const auto share = narrow_run(values);
    if (rows[i] < job.rows) store_share(job.to, rows[i], columns[i], share);
  }
  wait_for_earlier_kernels();  // the product waits only for this kernel
}

const void *ffn_narrow_kernel(ffn_dtype dtype) {
  return (const void *)(dtype == FFN_BFLOAT16 ? narrow<FFN_BFLOAT16> : narrow<FFN_FLOAT16>);
}

struct narrow_copy {
  DEVICE int64_t width(const ffn_normalizing &job) { return job.narrow_out.code_stride; }

  template <ffn_dtype DTYPE>
  DEVICE void store(const ffn_normalizing &job, int64_t token, int64_t column, eight &values) {
    round_each(DTYPE ? DTYPE : job.dtype, values);
    const int left = (int)ffn_min(job.columns - column, 8);
    UNROLL
    for (int i = 0; i < 8; i++)
      if ((DTYPE ? 0 : i) >= left) values[i] = 0;
    const auto share = narrow_run(values);
    if (column < width(job)) store_share(job.narrow_out, token, (uint32_t)column, share);
  }
};

const void *ffn_narrow_norm_kernel(ffn_dtype chunk_dtype) { return normalize_instance<narrow_copy>(chunk_dtype); }
