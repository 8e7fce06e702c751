// 16-bit operands of any strides and alignment, with a short k and many outputs. Bound by writing those, so it
// has no ring to set up, and several blocks on a multiprocessor hide each other's waits.
//
// A block has 128 tokens by 128 weight rows. Its threads load them element by element, a stage ahead, and
// leave them aligned in shared memory. A warp multiplies 16 tokens by all the rows, and adds in order of k.
#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx.cuh"
#include "gpu/shallow/parameters.h"

constexpr int HALF = FFN_SHALLOW_HALF, PITCH = FFN_SHALLOW_PITCH, WARP_TOKENS = 16, STEP = 16;
constexpr int X_ROW = 2 * HALF;  // in a stage, after the weights' rows
using half_sums = float[HALF / 8][4];

// A thread's pairs of so many rows: the same two inputs of every 16th. Zeros stand for what does not exist.
template <int ROWS>
class own_pairs {
  static constexpr int APART = 16, COUNT = ROWS / APART;
  uint32_t bits[COUNT][2] = {};
  int row, input;

 public:
  // Neighbouring lanes read neighbouring elements, whichever way those lie.
  __device__ __forceinline__ own_pairs(ffn_operand matrix, int64_t first_row, int rows, int first_input, int k) {
    const int along = threadIdx.x % APART, across = threadIdx.x / APART;
    row = matrix.column_stride == 1 ? across : along;
    input = 2 * (matrix.column_stride == 1 ? along : across);
    const char *first = address_of_16_bits(matrix, first_row + row, first_input + input);
    UNROLL
    for (int j = 0; j < 2; j++, first += matrix.column_stride * FFN_OPERAND_BYTES) {
      const int left = first_input + input + j < k ? rows - row : 0;
      const char *at = first;
      UNROLL
      for (int i = 0; i < COUNT; i++, at = computed_once(at + APART * matrix.row_stride * FFN_OPERAND_BYTES))
        if (APART * i < left) bits[i][j] = __ldca((const uint16_t *)at);
    }
  }

  __device__ __forceinline__ void store(uint32_t first_row) const {
    const uint32_t target = first_row + row * PITCH + input * FFN_OPERAND_BYTES;
    UNROLL
    for (int i = 0; i < COUNT; i++)
      in_shared<uint32_t>(target + i * APART * PITCH) = __byte_perm(bits[i][0], bits[i][1], 0x5410);
  }
};

// A thread's share of one stage.
class own_inputs {
  own_pairs<FFN_SHALLOW_TOKENS> x;
  own_pairs<HALF> halves[2];

  DEVICE own_pairs<HALF> of_half(const ffn_product &p, int half, int column, int input) {
    const ffn_weight_view &w = p.weight[p.paired ? half : 0];
    const int row = (int)first_row_of_half(p, half, column, HALF);
    return {{w.data, w.row_stride, w.column_stride}, row, (int)p.n - row, input, (int)p.k};
  }

 public:
  __device__ __forceinline__ own_inputs(const ffn_product &p, row_span tokens, int column, int input)
      : x(p.x, tokens.first, tokens.count, input, (int)p.k),
        halves{of_half(p, 0, column, input), of_half(p, 1, column, input)} {}

  __device__ __forceinline__ void store(uint32_t stage) const {
    x.store(stage + X_ROW * PITCH);
    UNROLL
    for (int i = 0; i < 2; i++) halves[i].store(stage + i * HALF * PITCH);
  }
};

// `inputs` is the address of the step's in the first row.
template <ffn_dtype DTYPE>
DEVICE void multiply_step(half_sums (&sums)[2], uint32_t inputs, int warp) {
  const int lane = threadIdx.x % WARP;
  const uint32_t x_at = inputs + (X_ROW + warp * WARP_TOKENS + lane % 16) * PITCH + lane / 16 * FFN_CHUNK_BYTES;
  const uint32_t weights_at = inputs + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * FFN_CHUNK_BYTES;
  const uint4 x = load_matrices(x_at);
  UNROLL
  for (int row = 0; row < 2 * HALF; row += 16) {
    const uint4 weights = load_matrices(weights_at + row * PITCH);
    multiply_16x8<DTYPE>(sums[row / HALF][row % HALF / 8], x, weights.x, weights.y);
    multiply_16x8<DTYPE>(sums[row / HALF][row % HALF / 8 + 1], x, weights.z, weights.w);
  }
}

// ---- The epilogue. A lane has two neighbouring columns of a half, for each of the warp's tokens. ----

using two_columns = float[2 * WARP_TOKENS];

// By way of the warp's own shared memory. The operations are those of finish_one, and so are the bits.
DEVICE void rearrange_and_add_bias(const ffn_product &p, const half_sums &sums, const ffn_addend &bias, int column,
                                   uint32_t own, two_columns &values) {
  constexpr int SUMS_PITCH = FFN_SHALLOW_SUMS_PITCH;
  const int lane = threadIdx.x % WARP;
  const float biases[] = {add(-0.0F, 1, bias, 0, min(column, (int)p.n - 1)),
                          add(-0.0F, 1, bias, 0, min(column + 1, (int)p.n - 1))};
  __syncwarp();
  UNROLL
  for (int i = 0; i < HALF / 4; i++) {
    const float *pair = &sums[i / 2][i % 2 * 2];
    in_shared<float2>(own + (i % 2 * 8 + lane / 4) * SUMS_PITCH + (i / 2 * 4 + lane % 4) * sizeof(float2)) = {pair[0],
                                                                                                              pair[1]};
  }
  __syncwarp();
  UNROLL
  for (int token = 0; token < WARP_TOKENS; token++) {
    const float2 pair = in_shared<float2>(own + token * SUMS_PITCH + lane * sizeof(float2));
    values[2 * token] = p.alpha * pair.x + biases[0];
    values[2 * token + 1] = p.alpha * pair.y + biases[1];
  }
}

DEVICE void add_residual(const ffn_product &p, row_span tokens, int column, two_columns &values) {
  UNROLL
  for (int i = 0; i < 2 * WARP_TOKENS; i++)
    values[i] = add(values[i], p.beta, p.residual, tokens.first + min(i / 2, tokens.count - 1),
                    min(column + i % 2, (int)p.n - 1));
}

DEVICE void store(const ffn_product &p, const ffn_shallow_plan &plan, row_span tokens, int column,
                  const two_columns &values) {
  const auto store_as = [&](ffn_dtype dtype) INLINED {
    const auto for_each_token = [&](auto visit) INLINED {
      const char *target = ffn_element(p.out, dtype, tokens.first * p.out_stride + column);
      UNROLL
      for (int token = 0; token < WARP_TOKENS;
           token++, target = computed_once(ffn_element(target, dtype, p.out_stride))) {
        __builtin_assume(__isGlobal(target));
        if (token < tokens.count) visit((char *)target, values[2 * token], values[2 * token + 1]);
      }
    };
    if (!plan.stores_pairs)
      for_each_token([&](char *target, float first, float second) {
        store_element(dtype, target, 0, first);
        if (column + 1 < (int)p.n) store_element(dtype, target, 1, second);
      });
    else if (dtype == FFN_FLOAT32)
      for_each_token([](char *target, float first, float second) { *(float2 *)target = {first, second}; });
    else
      for_each_token(
          [&](char *target, float first, float second) { *(uint32_t *)target = narrow_pair(dtype, first, second); });
  };
  if (column >= (int)p.n) return;
  if (p.out_dtype == FFN_FLOAT32) return store_as(FFN_FLOAT32);
  if (p.out_dtype == FFN_FLOAT16) return store_as(FFN_FLOAT16);
  store_as(FFN_BFLOAT16);
}

// `tokens` are the warp's.
DEVICE void finish(const ffn_product &p, const ffn_shallow_plan &plan, row_span tokens, int column,
                   half_sums (&sums)[2], uint32_t own) {
  column += threadIdx.x % WARP * 2;
  ROLLED
  for (int half = 0; half < (p.paired ? 1 : 2); half++, column += HALF) {
    two_columns values, ups;
    rearrange_and_add_bias(p, sums[0], p.bias[0], column, own, values);
    if (p.paired) rearrange_and_add_bias(p, sums[1], p.bias[1], column, own, ups);
    if (p.paired && is_swiglu(p.gate))
      apply_swiglu(values, ups);
    else if (p.activates)
      activate_half(p.gate, p.paired, values, ups);
    if (p.residual.data) add_residual(p, tokens, column, values);
    store(p, plan, tokens, column, values);
    if (p.paired) return;
    UNROLL
    for (int i = 0; i < HALF / 2; i++) sums[0][i / 4][i % 4] = sums[1][i / 4][i % 4];
  }
}

template <ffn_dtype DTYPE>
static __global__ void __launch_bounds__(FFN_SHALLOW_THREADS, 2)
    shallow(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_shallow_plan plan) {
  extern __shared__ __align__(16) char shared[];
  const row_span tokens = dense_span(p, (int64_t)(blockIdx.x / plan.tiles) * FFN_SHALLOW_TOKENS, FFN_SHALLOW_TOKENS);
  const int column = blockIdx.x % plan.tiles * (p.paired ? HALF : 2 * HALF), warp = warp_index();
  const row_span own_tokens = part_of(tokens, warp, WARP_TOKENS);
  let_next_kernel_start(false);

  half_sums sums[2] = {};
  own_inputs own(p, tokens, column, 0);
  ROLLED
  for (int input = 0; input < (int)p.k; input += FFN_SHALLOW_DEPTH) {
    own.store(shared_address(shared));
    __syncthreads();
    if (input + FFN_SHALLOW_DEPTH < (int)p.k) own = {p, tokens, column, input + FFN_SHALLOW_DEPTH};
    ROLLED
    for (int step = 0; step < FFN_SHALLOW_DEPTH && input + step < (int)p.k && own_tokens.count > 0; step += STEP)
      multiply_step<DTYPE>(sums, shared_address(shared) + FFN_OPERAND_BYTES * step, warp);
    __syncthreads();
  }
  if (own_tokens.count > 0)
    finish(p, plan, own_tokens, column, sums, shared_address(shared) + warp * WARP_TOKENS * FFN_SHALLOW_SUMS_PITCH);
}

const void *ffn_shallow_kernel(ffn_dtype dtype) {
  return (const void *)(dtype == FFN_BFLOAT16 ? shallow<FFN_BFLOAT16> : shallow<FFN_FLOAT16>);
}
