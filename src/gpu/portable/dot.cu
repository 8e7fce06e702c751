// Few tokens and weights of the same type, with any strides, on any GPU. Bound by reading the weights. It assumes no
// warp width.
//
// A block owns 16 weight rows and TOKENS tokens. A thread multiplies squares of 4 rows by 4 inputs, and SLICES threads
// take turns along k. Each adds its products in order of k; then the slices are added in order.
#include "gpu/device/epilogue.cuh"
#include "gpu/portable/parameters.h"

constexpr int GROUPS = FFN_DOT_ROWS / 4, SLICES = FFN_PORTABLE_THREADS / GROUPS, HALF = FFN_DOT_ROWS / 2;
constexpr int TURN = 4 * SLICES;  // inputs that the slices take together

struct square {
  float at[4][4];  // [row][input]
};

// Reads along whichever dimension is dense. ALIGNED promises a whole square, in aligned fours.
template <ffn_dtype DTYPE, bool TRANSPOSED, bool ALIGNED>
DEVICE square load_square(const ffn_operand &weight, int64_t row, int64_t rows, int64_t input, int64_t inputs) {
  square result;
  UNROLL
  for (int i = 0; i < 4; i++) {
    const void *p = TRANSPOSED ? address_in(DTYPE, weight, row, input + i) : address_in(DTYPE, weight, row + i, input);
    const four run = ALIGNED      ? load_aligned_four(DTYPE, p)
                     : TRANSPOSED ? load_four(DTYPE, p, weight.row_stride, i < inputs ? rows : 0)
                                  : load_four(DTYPE, p, weight.column_stride, i < rows ? inputs : 0);
    UNROLL
    for (int j = 0; j < 4; j++) (TRANSPOSED ? result.at[j][i] : result.at[i][j]) = run.at[j];
  }
  return result;
}

// A thread's next TURNS turns along k. All the weights are asked for before any is used, so that their latencies
// overlap.
template <ffn_dtype DTYPE, int TURNS, bool TRANSPOSED, bool ALIGNED, int TOKENS>
DEVICE void multiply_turns(const ffn_product &p, const ffn_operand &weight, int64_t row,
                           const int64_t (&x_rows)[TOKENS], int64_t first_input, float (&sums)[TOKENS][4]) {
  square w[TURNS];
  UNROLL
  for (int turn = 0; turn < TURNS; turn++) {
    const int64_t input = first_input + turn * TURN;
    w[turn] = load_square<DTYPE, TRANSPOSED, ALIGNED>(weight, row, p.n - row, input, p.k - input);
  }
  UNROLL
  for (int turn = 0; turn < TURNS; turn++) {
    const int64_t input = first_input + turn * TURN;
    UNROLL
    for (int t = 0; t < TOKENS; t++) {
      const void *source = address_in(DTYPE, p.x, x_rows[t], input);
      const four x =
          ALIGNED ? load_aligned_four(DTYPE, source) : load_four(DTYPE, source, p.x.column_stride, p.k - input);
      UNROLL
      for (int i = 0; i < 16; i++) sums[t][i % 4] = fmaf(w[turn].at[i % 4][i / 4], x.at[i / 4], sums[t][i % 4]);
    }
  }
}

template <ffn_dtype DTYPE, int TOKENS, bool TRANSPOSED, bool ALIGNED>
DEVICE void accumulate(const ffn_product &p, const ffn_operand &weight, int64_t row, const int64_t (&x_rows)[TOKENS],
                       int slice, float (&sums)[TOKENS][4]) {
  constexpr int TURNS = TOKENS == 1 ? 4 : 2;
  int64_t input = 4 * slice;
  ROLLED
  for (; ALIGNED && input + (TURNS - 1) * TURN < p.k; input += TURNS * TURN)
    multiply_turns<DTYPE, TURNS, TRANSPOSED, ALIGNED>(p, weight, row, x_rows, input, sums);
  ROLLED
  for (; input < p.k; input += TURN) multiply_turns<DTYPE, 1, TRANSPOSED, ALIGNED>(p, weight, row, x_rows, input, sums);
}

template <ffn_dtype DTYPE, int TOKENS, bool GROUPED>
static __global__ void __launch_bounds__(FFN_PORTABLE_THREADS, 2) portable_dot(const __grid_constant__ ffn_product p) {
  __shared__ float partial[TOKENS * FFN_DOT_ROWS][SLICES + 1];
  const int outputs = FFN_DOT_ROWS / ffn_weight_count(&p);
  const block_tile tile = tile_of_block<GROUPED>(p, TOKENS, outputs);
  if (tile.tokens.count == 0) return;
  const int64_t column = (int64_t)tile.column * outputs;
  int64_t x_rows[TOKENS];
  UNROLL
  for (int t = 0; t < TOKENS; t++) x_rows[t] = tile.tokens.x_row(p, min(t, tile.tokens.count - 1));

  // Neighbouring threads read neighbouring memory.
  const bool transposed = llabs(p.weight[0].row_stride) < llabs(p.weight[0].column_stride);
  const int group = transposed ? threadIdx.x % GROUPS : threadIdx.x / SLICES;
  const int slice = transposed ? threadIdx.x / GROUPS : threadIdx.x % SLICES;
  const expert_weight whole = weight_of_half(p, group * 4 / HALF, tile.tokens.expert);
  const ffn_operand weight = {address_in(DTYPE, whole, 0, 0), whole.row_stride, whole.column_stride};
  const int64_t row = first_row_of_half(p, group * 4 / HALF, column, HALF) + group * 4 % HALF;
  const bool aligned = row + 4 <= p.n && p.k % 4 == 0 && has_aligned_fours(DTYPE, weight, transposed) &&
                       has_aligned_fours(DTYPE, p.x, false);

  float sums[TOKENS][4] = {};
  if (transposed && aligned) accumulate<DTYPE, TOKENS, true, true>(p, weight, row, x_rows, slice, sums);
  if (transposed && !aligned) accumulate<DTYPE, TOKENS, true, false>(p, weight, row, x_rows, slice, sums);
  if (!transposed && aligned) accumulate<DTYPE, TOKENS, false, true>(p, weight, row, x_rows, slice, sums);
  if (!transposed && !aligned) accumulate<DTYPE, TOKENS, false, false>(p, weight, row, x_rows, slice, sums);

  UNROLL
  for (int i = 0; i < TOKENS * 4; i++) partial[i / 4 * FFN_DOT_ROWS + group * 4 + i % 4][slice] = sums[i / 4][i % 4];
  __syncthreads();
  const int t = threadIdx.x / FFN_DOT_ROWS, output = threadIdx.x % FFN_DOT_ROWS;
  if (t >= tile.tokens.count || output >= outputs || column + output >= p.n) return;
  float sum = 0, up = 0;
  for (int s = 0; s < SLICES; s++) {
    sum += partial[threadIdx.x][s];
    if (p.paired) up += partial[threadIdx.x + HALF][s];
  }
  finish_one(p, tile.tokens, t, column + output, sum, up);
}

template <ffn_dtype DTYPE, bool GROUPED>
static const void *instance(int tokens) {
  return (const void *)(tokens == 1   ? portable_dot<DTYPE, 1, GROUPED>
                        : tokens == 4 ? portable_dot<DTYPE, 4, GROUPED>
                                      : portable_dot<DTYPE, 8, GROUPED>);
}

const void *ffn_portable_dot_kernel(ffn_dtype dtype, int tokens, bool grouped) {
  return instance_for(dtype, [&](auto type) {
    return grouped ? instance<type.value, true>(tokens) : instance<type.value, false>(tokens);
  });
}
