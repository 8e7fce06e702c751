// Chooses each token's experts, on any GPU. Bound by latency. It assumes no warp width.
//
// A block takes one token. A candidate's place is the number of those that beat it, so all are found side by side. To
// leave few candidates, each thread first offers its best expert: the last choice cannot be worse than the top_k-th of
// those.
#include "gpu/device/across_block.cuh"
#include "gpu/device/elements.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/experts/parameters.h"

template <class KeyOf>
DEVICE int place_among(int count, uint64_t key, KeyOf key_of) {
  int place = 0;
#pragma unroll 8
  for (int i = 0; i < count; i++) place += key_of(i) > key;
  return place;
}

template <int THREADS>
class router {
 public:
  __device__ router(const ffn_routing &job, float *shared)
      : job(job),
        scores(shared),
        biased(scores + job.experts),
        ranks((uint32_t *)biased),
        group_scores(biased + job.experts),
        chosen((uint16_t *)group_scores),
        candidates((uint16_t *)(group_scores + ffn_route_spare_floats(&job))) {}

  __device__ __forceinline__ void route(int64_t token) const {
    compute_scores(token);
    rank_experts();
    const int count = gather_candidates(lowest_possible_choice());
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const int place = place_among(count, key(candidates[i]), [&](int other) { return key(candidates[other]); });
      if (place < job.top_k) chosen[place] = candidates[i];
    }
    __syncthreads();
    store_choices(token);
    __syncthreads();
  }

 private:
  const ffn_routing &job;
  float *scores, *biased;
  uint32_t *ranks;  // the upper halves of the keys, in the place of the biased scores
  float *group_scores;
  uint16_t *chosen, *candidates;  // the first in the place of the groups' scores

  __device__ uint64_t key(int expert) const { return (uint64_t)ranks[expert] << 32 | ~(uint32_t)expert; }

  // A thread looks after every THREADS-th expert.
  __device__ __forceinline__ void compute_scores(int64_t token) const {
    float largest = -INFINITY, sum = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < job.experts; i += THREADS) {
      scores[i] = load_element(job.dtype, job.logits, token * job.logits_stride + i);
      biased[i] = job.bias ? load_element(job.bias_dtype, job.bias, i * job.bias_stride) : 0;
      largest = fmaxf(largest, scores[i]);
    }
    if (!job.sigmoid) {
      largest = across_block<THREADS>(largest, [](float a, float b) { return fmaxf(a, b); });
      for (int i = threadIdx.x; i < job.experts; i += THREADS) sum += scores[i] = expf(scores[i] - largest);
      sum = across_block<THREADS>(sum, [](float a, float b) { return a + b; });
    }
    for (int i = threadIdx.x; i < job.experts; i += THREADS) {
      scores[i] = job.sigmoid ? 1 / (1 + expf(-scores[i])) : scores[i] / sum;
      biased[i] += scores[i];
    }
  }

  // Experts outside the best groups come after all others, even after NaN.
  __device__ __forceinline__ void rank_experts() const {
    __shared__ uint64_t last_group;
    const bool limited = job.top_groups < job.groups;
    const auto group_key = [&](int group) { return ffn_rank_key(group_scores[group], group); };
    if (limited) {
      __syncthreads();
      for (int i = threadIdx.x; i < job.groups; i += THREADS) group_scores[i] = ffn_group_score(&job, biased, i);
      __syncthreads();
      for (int i = threadIdx.x; i < job.groups; i += THREADS)
        if (place_among(job.groups, group_key(i), group_key) == job.top_groups - 1) last_group = group_key(i);
      __syncthreads();
    }
    for (int i = threadIdx.x; i < job.experts; i += THREADS) {
      const bool excluded = limited && group_key(i / (job.experts / job.groups)) < last_group;
      ranks[i] = excluded ? 0 : ffn_rank_of(biased[i]);
    }
  }

  __device__ __forceinline__ uint64_t lowest_possible_choice() const {
    __shared__ uint64_t offers[THREADS], lowest;
    if (job.top_k > THREADS) return 0;
    uint64_t best = 0;
    for (int i = threadIdx.x; i < job.experts; i += THREADS) best = key(i) > best ? key(i) : best;
    offers[threadIdx.x] = best;
    __syncthreads();
    const int place = place_among(min(job.experts, THREADS), best, [&](int i) { return offers[i]; });
    if (place == job.top_k - 1) lowest = best;
    __syncthreads();
    return lowest;
  }

  // In any order. Returns how many there are.
  __device__ __forceinline__ int gather_candidates(uint64_t lowest) const {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < job.experts; i += THREADS)
      if (key(i) >= lowest) candidates[atomicAdd(&count, 1)] = (uint16_t)i;
    __syncthreads();
    return count;
  }

  __device__ __forceinline__ void store_choices(int64_t token) const {
    float sum = 0;
#pragma unroll 4
    for (int place = 0; job.renormalize && place < job.top_k; place++) sum += scores[chosen[place]];
    for (int place = threadIdx.x; place < job.top_k; place += THREADS)
      ffn_store_choice(&job, token, place, chosen[place], ffn_weight_of_score(&job, scores[chosen[place]], sum));
  }
};

template <int THREADS>
static __global__ void __launch_bounds__(THREADS) route(const __grid_constant__ ffn_routing job) {
  extern __shared__ float shared_floats[];
  let_next_kernel_start(true);
  wait_for_earlier_kernels();
  for (int64_t token = blockIdx.x; token < job.m; token += gridDim.x) router<THREADS>(job, shared_floats).route(token);
}

const void *ffn_route_kernel(int threads) {
  return (const void *)(threads == FFN_FEW_ROUTE_THREADS ? route<FFN_FEW_ROUTE_THREADS>
                                                         : route<FFN_MANY_ROUTE_THREADS>);
}
