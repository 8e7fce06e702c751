// Chooses each token's experts, on any GPU. Bound by latency. It assumes no warp width.
//
// A block takes one token. Each choice is the largest key below the previous one, so nothing is marked or sorted.
#include "gpu/device/across_block.cuh"
#include "gpu/device/elements.cuh"
#include "gpu/device/overlap.cuh"
#include "gpu/experts/parameters.h"

// The largest of key_of(0) to key_of(count - 1) that is below `limit`.
template <class KeyOf>
DEVICE uint64_t next_key(int count, uint64_t limit, KeyOf key_of) {
  uint64_t best = 0;
  for (int i = threadIdx.x; i < count; i += FFN_ROUTE_THREADS) {
    const uint64_t key = key_of(i);
    if (key < limit && key > best) best = key;
  }
  return across_block<FFN_ROUTE_THREADS>(best, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
}

DEVICE void compute_scores(const ffn_routing &job, int64_t token, float *scores, float *biased) {
  float largest = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < job.experts; i += FFN_ROUTE_THREADS) {
    scores[i] = load_element(job.dtype, job.logits, token * job.logits_stride + i);
    largest = fmaxf(largest, scores[i]);
  }
  if (!job.sigmoid) {
    largest = across_block<FFN_ROUTE_THREADS>(largest, [](float a, float b) { return fmaxf(a, b); });
    for (int i = threadIdx.x; i < job.experts; i += FFN_ROUTE_THREADS) sum += scores[i] = expf(scores[i] - largest);
    sum = across_block<FFN_ROUTE_THREADS>(sum, [](float a, float b) { return a + b; });
  }
  for (int i = threadIdx.x; i < job.experts; i += FFN_ROUTE_THREADS) {
    scores[i] = job.sigmoid ? 1 / (1 + expf(-scores[i])) : scores[i] / sum;
    biased[i] = scores[i] + (job.bias ? load_element(job.bias_dtype, job.bias, i * job.bias_stride) : 0);
  }
  __syncthreads();
}

static __global__ void __launch_bounds__(FFN_ROUTE_THREADS) route(const __grid_constant__ ffn_routing job) {
  extern __shared__ float shared_floats[];
  float *scores = shared_floats, *biased = scores + job.experts, *group_scores = biased + job.experts;
  const auto group_key = [&](int group) { return ffn_rank_key(group_scores[group], group); };
  const bool limited = job.top_groups < job.groups;
  let_next_kernel_start(true);
  wait_for_earlier_kernels();

  for (int64_t token = blockIdx.x; token < job.m; token += gridDim.x) {
    compute_scores(job, token, scores, biased);
    uint64_t last_group = UINT64_MAX, key = UINT64_MAX;
    if (limited) {
      for (int i = threadIdx.x; i < job.groups; i += FFN_ROUTE_THREADS)
        group_scores[i] = ffn_group_score(&job, biased, i);
      for (int i = 0; i < job.top_groups; i++) last_group = next_key(job.groups, last_group, group_key);
    }
    float sum = 0;
    for (int place = 0; place < job.top_k; place++) {
      key = next_key(job.experts, key, [&](int expert) {
        const bool excluded = limited && group_key(expert / (job.experts / job.groups)) < last_group;
        return excluded ? 0 : ffn_rank_key(biased[expert], expert);
      });
      const int expert = ffn_index_of_key(key);
      sum += scores[expert];
      if (threadIdx.x == 0) ffn_store_choice(&job, token, place, expert, scores[expert]);
    }
    if (threadIdx.x == 0) ffn_scale_choices(&job, token, sum);
    __syncthreads();
  }
}

const void *ffn_route_kernel(void) { return (const void *)route; }
