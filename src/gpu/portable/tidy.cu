// Copies an x of any strides into aligned rows, and permutes its columns. It assumes no warp width.
//
// A thread writes two neighbouring columns at a time. Few rows are bound by latency, so the first indices are read
// while the previous kernel ends. Many rows would be bound by scattered reads, which shared memory serves faster.
#include "gpu/device/overlap.cuh"
#include "gpu/portable/parameters.h"

constexpr int THREADS = FFN_PORTABLE_THREADS, NO_EXPERT = -1;

// Called by every thread.
DEVICE int32_t expert_at(const ffn_tidying &job, int32_t position) {
  __shared__ int32_t found;
  if (job.groups.unsorted.ids.data) {
    const int32_t expert = ffn_expert_of_slot(&job.groups.unsorted, position, job.groups.experts);
    return expert < job.groups.experts ? expert : NO_EXPERT;
  }
  if (threadIdx.x == 0) found = NO_EXPERT;
  __syncthreads();
  for (int32_t expert = threadIdx.x; expert < job.groups.experts; expert += THREADS) {
    const ffn_group group = ffn_group_of(&job.groups, expert, job.rows);
    if (position >= group.first && position < group.first + group.rows) atomicMax(&found, expert);
  }
  __syncthreads();
  return found;
}

// Called by every thread.
template <class Element>
DEVICE void stage_row(Element *staging, const Element *row, int64_t stride, int columns) {
  constexpr int CHUNK = sizeof(uint4) / sizeof(Element);
  const int chunks = stride == 1 && (uintptr_t)row % sizeof(uint4) == 0 ? columns / CHUNK : 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < chunks; i += THREADS) ((uint4 *)staging)[i] = ((const uint4 *)row)[i];
  for (int i = CHUNK * chunks + threadIdx.x; i < columns; i += THREADS) staging[i] = row[i * stride];
  __syncthreads();
}

template <class Element>
struct alignas(2 * sizeof(Element)) pair_of {
  Element low, high;
};

template <class Element>
static __global__ void __launch_bounds__(THREADS)
    tidy(const __grid_constant__ ffn_tidying job, const __grid_constant__ ffn_tidy_plan plan) {
  constexpr int BATCH = 4, STEP = 2 * THREADS;
  extern __shared__ uint4 staging[];
  const uint32_t position = blockIdx.x / plan.spans;
  const int64_t begin = blockIdx.x % plan.spans * plan.span, end = ffn_min(begin + plan.span, job.columns);
  let_next_kernel_start(true);
  if (!job.settled) wait_for_earlier_kernels();

  const int32_t expert = job.groups.experts ? expert_at(job, (int32_t)position) : 0;
  if (expert == NO_EXPERT) return wait_for_earlier_kernels();
  const uint32_t row = job.groups.order ? job.groups.order[position] : position;
  const auto source_of = [&](int64_t column) {
    return ffn_listed_index(&job.permutation, expert, ffn_min(column, end - 1), job.columns);
  };
  pair_of<int64_t> sources[BATCH];
  const auto look_up = [&](int64_t first) {
    UNROLL
    for (int i = 0; i < BATCH; i++) sources[i] = {source_of(first + i * STEP), source_of(first + i * STEP + 1)};
  };
  look_up(begin + 2 * threadIdx.x);
  wait_for_earlier_kernels();

  const uint32_t x_row = job.groups.experts ? row / job.groups.rows_per_x : row;
  const Element *from = (const Element *)job.from.data + x_row * job.from.row_stride;
  int64_t stride = job.from.column_stride;
  if (plan.staged) {
    stage_row((Element *)staging, from, stride, (int)job.columns);
    from = (const Element *)staging;
    stride = 1;
  }
  auto *to = (pair_of<Element> *)((Element *)job.to + row * job.to_stride);
  for (int64_t first = begin + 2 * threadIdx.x; first < end; first += BATCH * STEP) {
    pair_of<Element> pairs[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) pairs[i] = {from[sources[i].low * stride], from[sources[i].high * stride]};
    if (first + BATCH * STEP < end) look_up(first + BATCH * STEP);
    UNROLL
    for (int i = 0; i < BATCH; i++)
      if (first + i * STEP < end) to[(first + i * STEP) / 2] = pairs[i];
  }
}

const void *ffn_tidy_kernel(ffn_dtype dtype) {
  return (const void *)(dtype == FFN_FLOAT32 ? tidy<uint32_t> : tidy<uint16_t>);
}
