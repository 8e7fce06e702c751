// Native operands of any types, strides and alignment, in products that are small or have few tokens. Bound by latency,
// or by the loads that the L1 cache serves, so it has no stages to set up: lanes load their fragments from memory.
//
// A block has 16 tokens by 16 outputs. Its warps take turns along k, and are added in order. On Hopper, the blocks of a
// cluster may share a tile in the same way.
#include "gpu/device/eight_inputs.cuh"
#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx_sm90.cuh"
#include "gpu/direct/parameters.h"

constexpr int TILE = FFN_DIRECT_TILE, OUTPUTS = TILE * TILE;
using warp_sums = float[2][2][4];  // [gate or up][eight tokens]

// Eight neighbours at any address, cut from the aligned chunks that cover them.
template <ffn_dtype DTYPE>
struct covering_chunks {
  static constexpr int WORDS = 2 * eight_inputs<DTYPE>::BYTES;
  uint4 chunks[WORDS / 4 + 1];
  uint32_t shift;

  __device__ __forceinline__ void load(const char *row, int64_t, int input, int) {
    const char *first = ffn_element(row, DTYPE, input);
    shift = (uintptr_t)first % FFN_CHUNK_BYTES;
    UNROLL
    for (int i = 0; i <= WORDS / 4; i++)
      chunks[i] = i < WORDS / 4 || shift ? __ldca((const uint4 *)start_of_chunk(first) + i) : uint4{};
  }

  __device__ __forceinline__ eight_inputs<DTYPE> inputs() const {
    const auto word = [&](int i) { return (&chunks[i / 4].x)[i % 4]; };
    const auto by_two = [&](int i) { return shift & 8 ? word(i + 2) : word(i); };
    const auto by_one = [&](int i) { return shift & 4 ? by_two(i + 1) : by_two(i); };
    return eight_inputs<DTYPE>::of_words(
        [&](int i) { return DTYPE == FFN_FLOAT32 ? by_one(i) : __funnelshift_r(by_one(i), by_one(i + 1), 8 * shift); });
  }
};

// Eight inputs of any stride, or zeros beyond k.
template <ffn_dtype DTYPE>
struct single_elements {
  uint32_t bits[8];

  __device__ __forceinline__ void load(const char *row, int64_t stride, int input, int k) {
    const char *at = ffn_element(row, DTYPE, input * stride);
    UNROLL
    for (int i = 0; i < 8; i++, at = ffn_element(at, DTYPE, stride))
      bits[i] = input + i >= k ? 0 : DTYPE == FFN_FLOAT32 ? __ldca((const uint32_t *)at) : __ldca((const uint16_t *)at);
  }

  __device__ __forceinline__ eight_inputs<DTYPE> inputs() const {
    return eight_inputs<DTYPE>::of_words(
        [&](int i) { return DTYPE == FFN_FLOAT32 ? bits[i] : __byte_perm(bits[2 * i], bits[2 * i + 1], 0x5410); });
  }
};

// A lane's two rows of each operand. Those that do not exist repeat the last that does; their sums are dropped.
struct lane_rows {
  const char *x[2], *weights[2][2];

  __device__ __forceinline__ lane_rows(const ffn_product &p, row_span tokens, int column) {
    UNROLL
    for (int i = 0; i < 2; i++) {
      const int own = 8 * i + threadIdx.x % WARP / 4, row = min(column + own, (int)p.n - 1);
      x[i] = address_in(p.x_dtype, p.x, tokens.first + min(own, tokens.count - 1), 0);
      UNROLL
      for (int half = 0; half < 2; half++)
        weights[half][i] =
            ffn_element(p.weight[half].data, ffn_native_dtype(p.weight[0].format), row * p.weight[half].row_stride);
    }
  }
};

// Asks for all that it needs before it waits for anything.
template <class X, class Weights>
DEVICE void multiply_turn(const ffn_product &p, warp_sums &sums, const lane_rows &rows, int tokens, int turn) {
  const int input = FFN_DIRECT_TURN * turn + threadIdx.x % 4 * 8;
  X x[2] = {};
  Weights weights[2][2] = {};
  UNROLL
  for (int i = 0; i < 2; i++) {
    weights[0][i].load(rows.weights[0][i], p.weight[0].column_stride, input, (int)p.k);
    if (p.paired) weights[1][i].load(rows.weights[1][i], p.weight[1].column_stride, input, (int)p.k);
    if (i == 0 || tokens > 8) x[i].load(rows.x[i], p.x.column_stride, input, (int)p.k);
  }
  UNROLL
  for (int half = 0; half < 2 && (half == 0 || p.paired); half++) {
    const decltype(Weights().inputs()) own[] = {weights[half][0].inputs(), weights[half][1].inputs()};
    UNROLL
    for (int i = 0; i < 4 && (i < 2 || tokens > 8); i++)
      multiply_step(sums[half][i / 2], own, x[i / 2].inputs(), i % 2 * 2);
  }
}

template <ffn_dtype X, ffn_dtype WEIGHTS>
DEVICE void take_turns(const ffn_product &p, const ffn_direct_plan &plan, warp_sums &sums, const lane_rows &rows,
                       int tokens, int turn) {
  ROLLED
  for (; turn < plan.turns; turn += plan.warps * plan.splits) {
    if ((uint32_t)(turn - plan.first_wide_turn) < plan.wide_turns)
      multiply_turn<covering_chunks<X>, covering_chunks<WEIGHTS>>(p, sums, rows, tokens, turn);
    else
      multiply_turn<single_elements<X>, single_elements<WEIGHTS>>(p, sums, rows, tokens, turn);
  }
}

// A warp's turns would each wait for memory, one after another. It is safe for weights that are still being written,
// because writes go through the same L2 cache.
DEVICE void prefetch_turns(const ffn_product &p, const ffn_direct_plan &plan, const lane_rows &rows, int first_turn) {
  constexpr int MOST_TURNS = 8;
  const int bytes = (int)ffn_dtype_bytes(ffn_native_dtype(p.weight[0].format));
  ROLLED
  for (int ahead = threadIdx.x % 4; ahead < MOST_TURNS; ahead += 4) {
    const int turn = first_turn + ahead * plan.warps * plan.splits;
    UNROLL
    for (int i = 0; i < 4; i++)
      if (turn < plan.turns && (i < 2 || p.paired))
        prefetch_line(rows.weights[i / 2][i % 2] + turn * FFN_DIRECT_TURN * bytes);
  }
}

// As own[token][output], with gate and up side by side.
DEVICE void park_sums(const warp_sums &sums, float2 *own) {
  const int lane = threadIdx.x % WARP;
  UNROLL
  for (int i = 0; i < 8; i++) {
    const int token = i / 4 * 8 + lane % 4 * 2 + i % 2, row = i / 2 % 2 * 8 + lane / 4;
    own[token * TILE + row] = {sums[0][i / 4][i % 4], sums[1][i / 4][i % 4]};
  }
}

DEVICE float2 add_warps(const float2 *parked, int warps) {
  float2 total = parked[0];
#pragma unroll 5
  for (int warp = 1; warp < warps; warp++) total.x += parked[warp * OUTPUTS].x, total.y += parked[warp * OUTPUTS].y;
  return total;
}

// Called by every thread, each of which has one output. The first block of the cluster gets the others' sums as if they
// were those of its warps.
DEVICE void gather_splits(const ffn_direct_plan &plan, float2 *parked, int split) {
#if __CUDA_ARCH__ >= 900
  float2 *own = parked + threadIdx.x, totals[FFN_DIRECT_MOST_SPLITS];
  *own = add_warps(own, plan.warps);
  share_with_cluster();
  const auto is_wanted = [&](int other) { return split == 0 && other < plan.splits; };
  UNROLL
  for (int other = 1; other < FFN_DIRECT_MOST_SPLITS; other++)
    if (is_wanted(other)) totals[other] = *(const float2 *)pointer_in_block(&own->x, other);
  UNROLL
  for (int other = 1; other < FFN_DIRECT_MOST_SPLITS; other++)
    if (is_wanted(other)) own[other * OUTPUTS] = totals[other];
  sync_cluster_relaxed();  // a block must outlive the reading of its sums
#endif
}

template <ffn_dtype DTYPE>
static __global__ void __launch_bounds__(FFN_DIRECT_MOST_WARPS *WARP)
    direct(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_direct_plan plan) {
  extern __shared__ float2 parked[];
  const uint32_t split = blockIdx.x & (plan.splits - 1), tile = blockIdx.x >> (__ffs(plan.splits) - 1);
  const row_span tokens = dense_span(p, tile % plan.token_tiles * TILE, TILE);
  const int column = tile / plan.token_tiles * TILE, warp = warp_index();
  const lane_rows rows(p, tokens, column);
  const int turn = split * plan.warps + warp;
  if (plan.prefetches && warp < plan.warps) prefetch_turns(p, plan, rows, turn);
  let_next_kernel_start(p.constant_weights);
  wait_for_earlier_kernels();
  if (ffn_has_addend(&p) && threadIdx.x < tokens.count * TILE && column + threadIdx.x % TILE < (int)p.n)
    prefetch_addends(p, tokens, threadIdx.x / TILE, column + threadIdx.x % TILE);

  if (warp < plan.warps) {
    warp_sums sums = {};
    if constexpr (DTYPE == FFN_FLOAT32)
      with_plane_types(p, [&](auto x, auto weights) INLINED {
        take_turns<decltype(x)::value, decltype(weights)::value>(p, plan, sums, rows, tokens.count, turn);
      });
    else
      take_turns<DTYPE, DTYPE>(p, plan, sums, rows, tokens.count, turn);
    park_sums(sums, parked + warp * OUTPUTS);
  }
  __syncthreads();
  if (plan.splits > 1) gather_splits(plan, parked, split);
  if (split > 0) return;

  ROLLED
  for (int i = threadIdx.x; i < tokens.count * TILE && column + i % TILE < (int)p.n; i += blockDim.x) {
    const float2 total = add_warps(parked + i, plan.splits > 1 ? plan.splits : plan.warps);
    finish_one(p, tokens, i / TILE, column + i % TILE, total.x, total.y);
  }
}

const void *ffn_direct_kernel(ffn_dtype dtype) {
  return instance_for(dtype, [](auto type) { return direct<type.value>; });
}
