// The general kernel through mma.sync: each warp reads, and if need be splits, its own fragments of both operands.
#include "gpu/general/kernel.cuh"

// One step, from `input`, which counts in eights.
template <ffn_dtype DTYPE, bool IN_WORDS, int OCTETS>
DEVICE void multiply_pairs_of(warp_sums &sums, const warp_views &views, uint32_t stage, int input) {
  uint4 weights[2];
  UNROLL
  for (int half = 0; half < 2; half++) {
    const auto pair = [&](int i) { return views[half].bits<IN_WORDS>(stage, i % 2, input + i / 2); };
    weights[half] = {pair(0), pair(1), pair(2), pair(3)};
  }
  UNROLL
  for (int octet = 0; octet < OCTETS; octet++) {
    const auto pair = [&](int i) { return views[FFN_X_PANEL].bits<IN_WORDS>(stage, octet, input + i); };
    const uint32_t low = pair(0), high = pair(1);
    UNROLL
    for (int half = 0; half < 2; half++) multiply_16x8<DTYPE>(sums[half][octet], weights[half], low, high);
  }
}

template <ffn_dtype X, ffn_dtype WEIGHTS, int OCTETS>
DEVICE void multiply_planes_of(warp_sums &sums, const warp_views &views, uint32_t stage, int input) {
  planes<WEIGHTS, 4> weights[2];
  UNROLL
  for (int i = 0; i < 8; i++) views[i / 4].split_into(weights[i / 4], i % 4, stage, i % 2, input + i / 2 % 2);
  UNROLL
  for (int octet = 0; octet < OCTETS; octet += 2) {
    planes<X, 2> x[2];
    UNROLL
    for (int i = 0; i < 4; i++) views[FFN_X_PANEL].split_into(x[i / 2], i % 2, stage, octet + i / 2, input + i % 2);
    multiply_planes(weights, x, [&](int half, int later) { return sums[half][octet + later]; });
  }
}

template <ffn_dtype DTYPE>
struct warp_multiplier {
  static constexpr bool IN_PLANES = DTYPE == FFN_FLOAT32, IN_WARPGROUPS = false;

  DEVICE void begin_producing() {}
  DEVICE void begin_consuming() {}

  template <int OCTETS>
  DEVICE void multiply_octets(const warp_work &work, warp_sums &sums) {
    const auto for_each_step = [&](auto multiply) INLINED {
      ROLLED
      for (int input = 2 * work.turn; 8 * input < work.inputs; input += 2 * work.plan.input_warps)
        multiply(sums, work.views, work.stage, input);
    };
    if constexpr (IN_PLANES)
      with_plane_types(work.p, [&](auto x, auto weights) INLINED {
        for_each_step(multiply_planes_of<decltype(x)::value, decltype(weights)::value, OCTETS>);
      });
    else if (work.plan.in_words)
      for_each_step(multiply_pairs_of<DTYPE, true, OCTETS>);
    else
      for_each_step(multiply_pairs_of<DTYPE, false, OCTETS>);
  }

  DEVICE void multiply(const warp_work &work, warp_sums &sums) {
    if (work.tokens <= FFN_GENERAL_FEW_TOKENS)
      multiply_octets<FFN_GENERAL_FEW_TOKENS / 8>(work, sums);
    else
      multiply_octets<MOST_OCTETS>(work, sums);
  }
};

const void *ffn_general_kernel_sm80(ffn_dtype dtype) {
  return instance_for(dtype, [](auto type) { return general<warp_multiplier<type.value>>; });
}
