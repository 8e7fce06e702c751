// Chooses among up to 512 experts that have no groups, from sm_80 on. Bound by latency.
//
// A warp takes one token, and a lane holds every 32nd score. Each choice is one maximum across the warp, and one
// minimum for the lowest expert that has it. Lane i keeps choice i.
#include "gpu/device/ptx.cuh"
#include "gpu/experts/parameters.h"

template <class Combine>
DEVICE float across_warp(float value, Combine combine) {
  UNROLL
  for (int distance = 1; distance < WARP; distance *= 2) value = combine(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

// An expert that does not exist has a logit of -Inf.
template <int COUNT>
DEVICE void turn_into_scores(bool sigmoid, float (&values)[COUNT]) {
  if (sigmoid) {
    UNROLL
    for (int i = 0; i < COUNT; i++) values[i] = 1 / (1 + expf(-values[i]));
    return;
  }
  float largest = -INFINITY, sum = 0;
  UNROLL
  for (int i = 0; i < COUNT; i++) largest = fmaxf(largest, values[i]);
  largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
  UNROLL
  for (int i = 0; i < COUNT; i++) sum += values[i] = expf(values[i] - largest);
  const float factor = 1 / across_warp(sum, [](float a, float b) { return a + b; });
  UNROLL
  for (int i = 0; i < COUNT; i++) values[i] *= factor;
}

// Finds the best of those that are left, and takes it out by setting its rank to zero.
template <int COUNT>
DEVICE int take_best(uint32_t (&ranks)[COUNT]) {
  uint32_t best = ranks[0], expert = threadIdx.x % WARP;
  UNROLL
  for (int i = 1; i < COUNT; i++)
    if (ranks[i] > best) best = ranks[i], expert = i * WARP + threadIdx.x % WARP;
  const uint32_t chosen = __reduce_min_sync(~0U, best == __reduce_max_sync(~0U, best) ? expert : ~0U);
  UNROLL
  for (int i = 0; i < COUNT; i++)
    if (chosen == i * WARP + threadIdx.x % WARP) ranks[i] = 0;
  return chosen;
}

template <int COUNT>
static __global__ void __launch_bounds__(FFN_ROUTING_WARPS *WARP)
    route_by_warps(const __grid_constant__ ffn_routing job) {
  __shared__ float all_scores[FFN_ROUTING_WARPS][COUNT * WARP];
  const int lane = threadIdx.x % WARP, warp = warp_index();
  const int64_t token = (int64_t)blockIdx.x * FFN_ROUTING_WARPS + warp;
  const void *logits = ffn_element(job.logits, job.dtype, token * job.logits_stride);
  let_next_kernel_start(true);
  wait_for_earlier_kernels();
  if (token >= job.m) return;

  float scores[COUNT], biases[COUNT];
  UNROLL
  for (int i = 0, expert = lane; i < COUNT; i++, expert += WARP) {
    scores[i] = expert < job.experts ? load_element(job.dtype, logits, expert) : -INFINITY;
    biases[i] = expert < job.experts && job.bias ? load_element(job.bias_dtype, job.bias, expert * job.bias_stride) : 0;
  }
  turn_into_scores(job.sigmoid, scores);
  uint32_t ranks[COUNT];
  UNROLL
  for (int i = 0, expert = lane; i < COUNT; i++, expert += WARP) {
    ranks[i] = expert < job.experts ? ffn_rank_of(scores[i] + biases[i]) : 0;
    all_scores[warp][expert] = scores[i];
  }
  __syncwarp();

  int own_choice = 0;
  float sum = 0;
  for (int place = 0; place < job.top_k; place++) {
    const int chosen = take_best(ranks);
    sum += all_scores[warp][chosen];
    if (place == lane) own_choice = chosen;
  }
  if (lane < job.top_k)
    ffn_store_choice(&job, token, lane, own_choice, ffn_weight_of_score(&job, all_scores[warp][own_choice], sum));
}

const void *ffn_route_by_warps_kernel(int experts) {
  constexpr int MOST = FFN_MOST_EXPERTS_IN_A_WARP / WARP;
  return (const void *)(experts <= 4 * WARP ? route_by_warps<4> : route_by_warps<MOST>);
}
