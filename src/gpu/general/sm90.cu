// The general kernel through wgmma. A warpgroup takes one round of inputs from each stage, for 64 tokens and 64 rows of
// each half. Its warps lay out x together, aligned and split, and each holds its own rows of the weights in registers.
#include "gpu/device/ptx_wgmma.cuh"
#include "gpu/device/swizzle.cuh"
#include "gpu/general/kernel.cuh"

constexpr int TOKENS = FFN_GENERAL_MANY_TOKENS;
using half_sums = float[TOKENS / 2];

DEVICE half_sums &sums_of_half(warp_sums &sums, int half) { return *(half_sums *)sums[half]; }

DEVICE uint4 fragment_of(const uint32_t (&pairs)[4]) { return {pairs[0], pairs[1], pairs[2], pairs[3]}; }

// A warpgroup's x, in pieces of one step of one plane. Four pieces make a swizzled square.
class operand_x {
  static constexpr int SQUARE_BYTES = TOKENS * LINE_BYTES, PIECE_CHUNKS = 2;
  static_assert(4 * SQUARE_BYTES <= FFN_GENERAL_CONSUMER_BYTES);
  uint32_t squares;

 public:
  __device__ explicit operand_x(const warp_work &work)
      : squares(work.own_memory + (warp_index() / 4 - 1) * 2 * SQUARE_BYTES) {}

  // Waits until the other warps have multiplied the last.
  DEVICE void claim() { sync_own_warpgroup(); }

  // The warp's 16 tokens.
  __device__ __forceinline__ void store(int piece, const uint32_t (&pairs)[4]) const {
    const uint32_t lane = threadIdx.x % WARP, token = threadIdx.x % WARPGROUP / WARP * 16 + lane % 16;
    const uint32_t place = swizzled_chunk(token, piece % 4 * PIECE_CHUNKS + lane / 16);
    store_matrices<false>(squares + piece / 4 * SQUARE_BYTES + place, fragment_of(pairs));
  }

  DEVICE void publish() {
    fence_before_async_use();
    sync_own_warpgroup();
  }

  __device__ uint64_t descriptor(int piece) const {
    return wgmma_descriptor(squares + piece / 4 * SQUARE_BYTES) + piece % 4 * PIECE_CHUNKS;
  }
};

// `input` is the round's first, in eights.
template <ffn_dtype DTYPE, bool IN_WORDS>
DEVICE void multiply_round_of_pairs(const warp_work &work, int input, warp_sums &sums) {
  constexpr int STEPS = ffn_general_round(false) / FFN_GENERAL_STEP;
  uint32_t pairs[FFN_PANELS][STEPS][4];
  const auto read = [&](int which) INLINED {
    UNROLL
    for (int i = 0; i < 4 * STEPS; i++)
      pairs[which][i / 4][i % 4] = work.views[which].bits<IN_WORDS>(work.stage, i % 2, input + i / 2);
  };
  const operand_x x(work);
  read(FFN_X_PANEL);
  x.claim();
  UNROLL
  for (int step = 0; step < STEPS; step++) x.store(step, pairs[FFN_X_PANEL][step]);

  UNROLL
  for (int half = 0; half < 2; half++) {
    read(half);
    UNROLL
    for (int step = 0; step < STEPS; step++) pin_registers(pairs[half][step]);
    if (half == 0) x.publish();
    wgmma_begin();
    UNROLL
    for (int step = 0; step < STEPS; step++)
      wgmma_from_registers<DTYPE, TOKENS>(sums_of_half(sums, half), fragment_of(pairs[half][step]), x.descriptor(step),
                                          true);
    wgmma_commit();
  }
  wgmma_wait<0>();
  UNROLL
  for (int half = 0; half < 2; half++) pin_registers(sums_of_half(sums, half));
}

// As multiply_planes, but the tensor cores sum a whole round. While they have one half, the warp sees to the other.
template <ffn_dtype X, ffn_dtype WEIGHTS>
DEVICE void multiply_round_of_planes(const warp_work &work, int input, warp_sums &sums) {
  constexpr int STEPS = ffn_general_round(true) / FFN_GENERAL_STEP;
  constexpr int X_PLANES = planes<X, 4>::COUNT, WEIGHT_PLANES = planes<WEIGHTS, 4>::COUNT;
  const auto split = [&](auto &steps, int which) INLINED {
    UNROLL
    for (int i = 0; i < 4 * STEPS; i++)
      work.views[which].split_into(steps[i / 4], i % 4, work.stage, i % 2, input + i / 2);
  };
  const operand_x x(work);
  planes<X, 4> tokens[STEPS];
  split(tokens, FFN_X_PANEL);
  x.claim();
  UNROLL
  for (int piece = 0; piece < X_PLANES * STEPS; piece++) x.store(piece, tokens[piece % STEPS].at[piece / STEPS]);

  planes<WEIGHTS, 4> weights[2][STEPS];
  half_sums terms[2];
  // Adds the products of the planes whose numbers add up to `depth`.
  const auto multiply = [&](int half, int depth) INLINED {
    bool accumulate = depth < 2;
    UNROLL
    for (int plane = max(depth - X_PLANES + 1, 0); plane <= depth && plane < WEIGHT_PLANES; plane++) {
      UNROLL
      for (int step = 0; step < STEPS; step++, accumulate = true)
        wgmma_from_registers<FFN_BFLOAT16, TOKENS>(terms[half], fragment_of(weights[half][step].at[plane]),
                                                   x.descriptor((depth - plane) * STEPS + step), accumulate);
    }
  };

  UNROLL
  for (int half = 0; half < 2; half++) {
    split(weights[half], half);
    UNROLL
    for (int i = 0; i < WEIGHT_PLANES * STEPS; i++) pin_registers(weights[half][i % STEPS].at[i / STEPS]);
    forget_registers(terms[half]);
    if (half == 0) x.publish();
    wgmma_begin();
    multiply(half, 2);
    multiply(half, 1);
    wgmma_commit();
  }
  UNROLL
  for (int half = 0; half < 2; half++) {
    wgmma_wait<1>();
    pin_registers(terms[half]);
    change_each(terms[half], without_nan);
    pin_registers(terms[half]);
    wgmma_begin();
    multiply(half, 0);
    wgmma_commit();
  }
  UNROLL
  for (int half = 0; half < 2; half++) {
    if (half)
      wgmma_wait<0>();
    else
      wgmma_wait<1>();
    pin_registers(terms[half]);
    UNROLL
    for (int i = 0; i < TOKENS / 2; i++) sums_of_half(sums, half)[i] += terms[half][i];
  }
}

template <ffn_dtype DTYPE>
struct warpgroup_multiplier {
  static constexpr bool IN_PLANES = DTYPE == FFN_FLOAT32, IN_WARPGROUPS = true;

  DEVICE void begin_producing() { shrink_registers<72>(); }
  DEVICE void begin_consuming() { grow_registers<216>(); }

  DEVICE void multiply(const warp_work &work, warp_sums &sums) {
    const int input = work.turn * ffn_general_round(IN_PLANES) / 8;
    if (8 * input >= work.inputs) return;
    if constexpr (IN_PLANES)
      with_plane_types(work.p, [&](auto x, auto weights) INLINED {
        multiply_round_of_planes<decltype(x)::value, decltype(weights)::value>(work, input, sums);
      });
    else if (work.plan.in_words)
      multiply_round_of_pairs<DTYPE, true>(work, input, sums);
    else
      multiply_round_of_pairs<DTYPE, false>(work, input, sums);
  }
};

const void *ffn_general_kernel_sm90(ffn_dtype dtype) {
  return instance_for(dtype, [](auto type) { return general<warpgroup_multiplier<type.value>>; });
}
