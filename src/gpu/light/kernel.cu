// Products with a short k, of one native type with any strides and alignment. Bound by latency or by writing the
// output, so it has small tiles and little code, and leaves the tensor cores alone.
//
// A block has SQUARES times 32 tokens by 32 weight rows of each half, and stages 32 inputs at a time as float32. A
// thread has four tokens of each square, and one row of each half. It adds a stage's products in order of k, and then
// the stages in order.
#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx.cuh"
#include "gpu/light/parameters.h"

constexpr int SIDE = FFN_LIGHT_SIDE, WARPS = FFN_LIGHT_THREADS / WARP, OWN = SIDE / WARPS;
static_assert(SIDE == WARP && OWN == 4);

// [input][row]. A thread reads four tokens at once.
using x_square = float[SIDE][SIDE + OWN];
using weight_square = float[SIDE][SIDE + 1];

// A thread's elements of a square in each stage. Those that do not exist repeat the last that do; they are not
// multiplied, or their sums are dropped.
template <ffn_dtype DTYPE>
struct own_elements {
  const char *square;
  int last_row;
  uint32_t bits[OWN];

  __device__ __forceinline__ void start(const ffn_light_operand &from, int first_row) {
    first_row = min(first_row, from.rows - 1);
    square = computed_once(from.data + (int64_t)first_row * (from.by_rows ? from.warp_bytes : from.lane_bytes));
    last_row = from.rows - 1 - first_row;
    if (threadIdx.x == 0)
      prefetch_line(square);  // or ptxas works all this out only after the previous kernel has ended
  }

  __device__ __forceinline__ void request(const ffn_light_operand &from, int inputs) {
    const int lane = min((int)threadIdx.x % WARP, from.by_rows ? inputs - 1 : last_row);
    const char *first = square + (int64_t)lane * from.lane_bytes;
    UNROLL
    for (int i = 0; i < OWN; i++) {
      const int warp = min((int)threadIdx.x / WARP + i * WARPS, from.by_rows ? last_row : inputs - 1);
      const char *at = first + (int64_t)warp * from.warp_bytes;
      bits[i] = DTYPE == FFN_FLOAT32 ? __ldca((const uint32_t *)at) : __ldca((const uint16_t *)at);
    }
    square += SIDE * (from.by_rows ? from.lane_bytes : from.warp_bytes);
  }

  template <int PITCH>
  __device__ __forceinline__ void stage(const ffn_light_operand &from, float (&to)[SIDE][PITCH]) const {
    const int lane_step = from.by_rows ? PITCH : 1, warp_step = from.by_rows ? 1 : PITCH;
    float *first = &to[0][0] + threadIdx.x % WARP * lane_step + threadIdx.x / WARP * warp_step;
    UNROLL
    for (int i = 0; i < OWN; i++)
      first[i * WARPS * warp_step] = DTYPE == FFN_FLOAT32 ? __uint_as_float(bits[i]) : widen(DTYPE, bits[i]);
  }
};

template <int SQUARES>
struct light_stage {
  alignas(four) x_square x[SQUARES];
  weight_square halves[2];

  __device__ __forceinline__ void multiply(int inputs, float (&sums)[2][OWN * SQUARES]) const {
    float runs[2][OWN * SQUARES] = {};
#pragma unroll 4
    for (int input = 0; input < inputs; input++) {
      UNROLL
      for (int i = 0; i < OWN * SQUARES; i++) {
        const float token = ((const four *)x[i / OWN][input])[threadIdx.x / WARP].at[i % OWN];
        UNROLL
        for (int half = 0; half < 2; half++)
          runs[half][i] = fmaf(token, halves[half][input][threadIdx.x % WARP], runs[half][i]);
      }
    }
    UNROLL
    for (int i = 0; i < OWN * SQUARES; i++) sums[0][i] += runs[0][i], sums[1][i] += runs[1][i];
  }
};

// From the thread's first token to its token i.
constexpr __device__ int token_of(int i) { return i / OWN * SIDE + i % OWN; }

template <int COUNT>
DEVICE void store_column(const ffn_product &p, int token, int column, const float (&values)[COUNT]) {
  const int tokens = (int)p.m - token;
  const auto store_as = [&](ffn_dtype dtype) INLINED {
    const char *top = ffn_element(p.out, dtype, token * p.out_stride + column);
    UNROLL
    for (int i = 0; i < COUNT; i++)
      if (token_of(i) < tokens) store_element(dtype, (char *)top, token_of(i) * p.out_stride, values[i]);
  };
  if (p.out_dtype == FFN_FLOAT32) return store_as(FFN_FLOAT32);
  if (p.out_dtype == FFN_FLOAT16) return store_as(FFN_FLOAT16);
  store_as(FFN_BFLOAT16);
}

// `token` and `column` are the thread's first. The operations are those of finish_one, and so are the bits.
template <int COUNT>
DEVICE void finish(const ffn_product &p, int token, int column, float (&sums)[2][COUNT]) {
  ROLLED
  for (int half = 0; half < (p.paired ? 1 : 2) && column < (int)p.n; half++, column += SIDE) {
    const auto scale_and_add = [&](float(&values)[COUNT], const ffn_addend &bias) INLINED {
      const float own = add(-0.0F, 1, bias, 0, column);  // adding -0 changes nothing
      change_each(values, [&](float sum) { return p.alpha * sum + own; });
    };
    scale_and_add(sums[0], p.bias[0]);
    if (p.paired) scale_and_add(sums[1], p.bias[1]);
    if (p.activates) activate_half(p.gate, p.paired, sums[0], sums[1]);
    if (p.residual.data) {
      UNROLL
      for (int i = 0; i < COUNT; i++)
        sums[0][i] = add(sums[0][i], p.beta, p.residual, min(token + token_of(i), (int)p.m - 1), column);
    }
    store_column(p, token, column, sums[0]);
    UNROLL
    for (int i = 0; i < COUNT; i++) sums[0][i] = sums[1][i];
  }
}

template <ffn_dtype DTYPE, int SQUARES>
static __global__ void __launch_bounds__(FFN_LIGHT_THREADS, SQUARES == 1 ? 4 : 3)
    light(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_light_plan plan) {
  __shared__ light_stage<SQUARES> stage;
  static_assert(sizeof stage == ffn_light_shared_bytes(SQUARES));
  const int token = blockIdx.x / plan.tiles * SQUARES * SIDE, column = blockIdx.x % plan.tiles * plan.tile_outputs;
  own_elements<DTYPE> x[SQUARES], halves[2];
  // Calls visit(the thread's elements, their operand, their first row, their square in the stage).
  const auto for_each_square = [&](auto visit) INLINED {
    UNROLL
    for (int i = 0; i < 2; i++) visit(halves[i], plan.halves[i], column + i * plan.second_half, stage.halves[i]);
    UNROLL
    for (int i = 0; i < SQUARES; i++) visit(x[i], plan.x, token + i * SIDE, stage.x[i]);
  };
  const auto request = [&](int inputs) INLINED {
    for_each_square([&](auto &own, auto &from, int, auto &) INLINED { own.request(from, inputs); });
  };
  for_each_square([](auto &own, auto &from, int row, auto &) INLINED { own.start(from, row); });
  let_next_kernel_start(p.constant_weights);
  wait_for_earlier_kernels();

  request(plan.k);
  const int own_token = token + warp_index() * OWN, own_column = column + threadIdx.x % WARP;
  if (own_column < (int)p.n) prefetch_addend(p.bias[0], 0, own_column);
  float sums[2][OWN * SQUARES] = {};
  ROLLED
  for (int left = plan.k;; left -= SIDE) {
    for_each_square([](auto &own, auto &from, int, auto &to) INLINED { own.stage(from, to); });
    __syncthreads();
    if (left > SIDE) request(left - SIDE);
    if (own_token < plan.x.rows) stage.multiply(min(left, SIDE), sums);
    if (left <= SIDE) break;
    __syncthreads();
  }
  if (own_token < plan.x.rows) finish(p, own_token, own_column, sums);
}

const void *ffn_light_kernel(ffn_dtype dtype, int squares) {
  return instance_for(dtype, [&](auto type) { return squares == 1 ? light<type.value, 1> : light<type.value, 2>; });
}
