// Lists slots by expert, on any GPU. Bound by latency. It assumes no warp width.
//
// Every block counts all the slots, and those before its own share, and then places its share. So one launch does it.
// The order within an expert varies from run to run, which no result depends on.
#include "gpu/device/elements.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/experts/parameters.h"

constexpr int OWN_EXPERTS = FFN_MAX_EXPERTS / FFN_SORT_THREADS, BATCH = 16;

// Calls visit(slot, expert) for the slots from `begin` to `end` that name one. A batch of loads is under way at once.
template <class Id, class Visit>
DEVICE void for_each_slot_as(const ffn_sorting &job, int begin, int end, Visit visit) {
  const uint32_t top_k = job.choices.top_k;
  const int64_t gap = job.choices.ids.row_stride - top_k;
  for (int first = begin + threadIdx.x; first < end; first += BATCH * FFN_SORT_THREADS) {
    const auto slot = [&](int i) { return (uint32_t)min(first + i * FFN_SORT_THREADS, end - 1); };
    const Id *given = (const Id *)job.choices.ids.data;
    Id ids[BATCH];
    if (gap) {
      UNROLL
      for (int i = 0; i < BATCH; i++) ids[i] = given[slot(i) + slot(i) / top_k * gap];
    } else {
      UNROLL
      for (int i = 0; i < BATCH; i++) ids[i] = given[slot(i)];
    }
    UNROLL
    for (int i = 0; i < BATCH; i++)
      if (first + i * FFN_SORT_THREADS < end && ids[i] < (Id)job.experts) visit(slot(i), (int)ids[i]);
  }
}

template <class Visit>
DEVICE void for_each_slot(const ffn_sorting &job, int begin, int end, Visit visit) {
  if (job.choices.ids.dtype == FFN_INT64)
    for_each_slot_as<uint64_t>(job, begin, end, visit);
  else
    for_each_slot_as<uint32_t>(job, begin, end, visit);
}

static __global__ void __launch_bounds__(FFN_SORT_THREADS) sort(const __grid_constant__ ffn_sorting job) {
  __shared__ int before[FFN_MAX_EXPERTS], after[FFN_MAX_EXPERTS], ends[FFN_SORT_THREADS];
  const int share = (job.slots + gridDim.x - 1) / gridDim.x, begin = blockIdx.x * share;
  for (int expert = threadIdx.x; expert < job.experts; expert += FFN_SORT_THREADS) before[expert] = after[expert] = 0;
  __syncthreads();
  let_next_kernel_start(false);
  for_each_slot(job, 0, job.slots,
                [&](int slot, int expert) { atomicAdd(&(slot < begin ? before : after)[expert], 1); });
  __syncthreads();

  const int first = threadIdx.x * OWN_EXPERTS, last = min(first + OWN_EXPERTS, job.experts) - 1;
  int end = 0;
  for (int expert = first; expert <= last; expert++) end += before[expert] + after[expert];
  for (int distance = 1; distance * OWN_EXPERTS < job.experts; distance *= 2) {
    ends[threadIdx.x] = end;
    __syncthreads();
    if (threadIdx.x >= distance) end += ends[threadIdx.x - distance];
    __syncthreads();
  }
  for (int expert = last; expert >= first; expert--) {
    if (blockIdx.x == 0) job.offsets[expert + 1] = end;
    end -= before[expert] + after[expert];
    before[expert] += end;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) job.offsets[0] = 0;
  __syncthreads();
  for_each_slot(job, begin, min(begin + share, job.slots),
                [&](int slot, int expert) { job.order[atomicAdd(&before[expert], 1)] = slot; });
}

const void *ffn_sort_kernel(void) { return (const void *)sort; }
