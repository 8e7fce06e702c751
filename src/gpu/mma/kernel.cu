// Many tokens of a 16-bit type on Ampere, Ada and chips after Hopper. Bound by mma.sync.
//
// A block of four warps owns a square tile, and each warp a quarter of it. Three stages of 64 inputs arrive by
// cp.async, in rows of 128 bytes whose 16-byte chunks are swizzled against bank conflicts: 96 KB at most, which sm_86
// can give. Each sum adds its products in order of k.
#include "gpu/device/fragments.cuh"
#include "gpu/mma/loads.cuh"

constexpr int STEPS = FFN_TILE_DEPTH / 16;  // instructions deep, in a stage

// 16 rows by 16 inputs, as four matrices: first down the rows for x, and first along the inputs for weights.
template <bool TRANSPOSED, bool ROWS_FIRST>
DEVICE uint4 load_fragments(uint32_t stage, int row, int input) {
  const int lane = threadIdx.x % WARP, first = lane / 8 % 2 * 8, second = lane / 16 * 8;
  row += (ROWS_FIRST ? first : second) + (TRANSPOSED ? 0 : lane % 8);
  input += (ROWS_FIRST ? second : first) + (TRANSPOSED ? lane % 8 : 0);
  return load_matrices<TRANSPOSED>(stage + chunk_offset<TRANSPOSED>(row, input));
}

// The first token and weight row of the warp's quarter.
DEVICE int own_token(int half_side) { return threadIdx.x / WARP / 2 * half_side; }
DEVICE int own_row(int half_side) { return threadIdx.x / WARP % 2 * half_side; }

// A warp's operands for one step, in BLOCKS of 16 rows.
template <int BLOCKS>
struct step_operands {
  uint4 x[BLOCKS], weights[BLOCKS];

  template <bool X_TRANSPOSED, bool WEIGHT_TRANSPOSED>
  __device__ void load(uint32_t stage, int step) {
    constexpr int HALF = 16 * BLOCKS;
    UNROLL
    for (int i = 0; i < BLOCKS; i++) {
      x[i] = load_fragments<X_TRANSPOSED, true>(stage, own_token(HALF) + 16 * i, 16 * step);
      weights[i] =
          load_fragments<WEIGHT_TRANSPOSED, false>(stage + 2 * HALF * LINE_BYTES, own_row(HALF) + 16 * i, 16 * step);
    }
  }
};

template <ffn_dtype DTYPE, int BLOCKS>
DEVICE void multiply_step(float (&sums)[BLOCKS][2 * BLOCKS][4], const step_operands<BLOCKS> &operands) {
  UNROLL
  for (int i = 0; i < BLOCKS; i++) {
    UNROLL
    for (int j = 0; j < BLOCKS; j++) {
      const uint4 w = operands.weights[j];
      multiply_16x8<DTYPE>(sums[i][2 * j], operands.x[i], w.x, w.y);
      multiply_16x8<DTYPE>(sums[i][2 * j + 1], operands.x[i], w.z, w.w);
    }
  }
}

// The main loop. Each step's operands are loaded while the step before it is multiplied.
template <ffn_dtype DTYPE, bool X_TRANSPOSED, bool WEIGHT_TRANSPOSED, int BLOCKS, class Loader>
DEVICE void multiply_tile(float (&sums)[BLOCKS][2 * BLOCKS][4], Loader &loader, uint32_t stages, int k) {
  constexpr int SIDE = 32 * BLOCKS, STAGE_BYTES = 2 * SIDE * LINE_BYTES;
  UNROLL
  for (int stage = 0; stage < FFN_MMA_STAGES; stage++)
    loader.load_next(stages + stage * STAGE_BYTES, k - stage * FFN_TILE_DEPTH);
  wait_for_copies<FFN_MMA_STAGES - 1>();
  __syncthreads();
  step_operands<BLOCKS> operands[2];
  operands[0].template load<X_TRANSPOSED, WEIGHT_TRANSPOSED>(stages, 0);

  for (int left = k, stage = 0; left > 0; left -= FFN_TILE_DEPTH) {
    UNROLL
    for (int step = 0; step < STEPS; step++) {
      const int drained = stage, next = (step + 1) % STEPS;
      if (next == 0) {  // the last step's operands are in registers, so the stage is free
        wait_for_copies<FFN_MMA_STAGES - 2>();
        __syncthreads();
        stage = stage == FFN_MMA_STAGES - 1 ? 0 : stage + 1;
      }
      operands[next % 2].template load<X_TRANSPOSED, WEIGHT_TRANSPOSED>(stages + stage * STAGE_BYTES, next);
      if (next == 0) loader.load_next(stages + drained * STAGE_BYTES, left - FFN_MMA_STAGES * FFN_TILE_DEPTH);
      multiply_step<DTYPE>(sums, operands[step % 2]);
    }
  }
  wait_for_copies<0>();
  __syncthreads();
}

// The sums pass through the idle stages, a row for each token, so that threads finish neighbouring columns.
template <int BLOCKS>
DEVICE void finish_tile(const ffn_product &p, bool interleaved, const row_span &tokens, int64_t column,
                        const float (&sums)[BLOCKS][2 * BLOCKS][4], float *staged) {
  constexpr int HALF = 16 * BLOCKS, SIDE = 2 * HALF, PITCH = SIDE + 8, FOURS = HALF / 4;
  UNROLL
  for (int i = 0; i < BLOCKS; i++) {
    UNROLL
    for (int j = 0; j < 2 * BLOCKS; j++)
      stage_fragment(staged + (own_token(HALF) + 16 * i) * PITCH, PITCH, HALF, interleaved, own_row(HALF) / 8 + j,
                     sums[i][j]);
  }
  __syncthreads();
  ROLLED
  for (int item = threadIdx.x; item < SIDE * FOURS; item += FFN_MMA_THREADS) {
    const four *first = (const four *)(staged + item / FOURS * PITCH) + item % FOURS;
    finish_halves(p, tokens, item / FOURS, column + item % FOURS * 4, HALF, first[0], first[FOURS]);
  }
}

template <ffn_dtype DTYPE, int SIDE, bool X_TRANSPOSED, bool WEIGHT_TRANSPOSED, bool GROUPED>
static __global__ void __launch_bounds__(FFN_MMA_THREADS, 2)
    mma_kernel(const __grid_constant__ ffn_product p, const ffn_tile_layout layout) {
  constexpr int HALF = SIDE / 2, BLOCKS = HALF / 16;
  extern __shared__ __align__(128) char shared[];
  const int outputs = SIDE / ffn_weight_count(&p);
  const block_tile tile = tile_of_block<GROUPED>(p, SIDE, outputs);
  if (tile.tokens.count == 0) return;
  const int64_t column = (int64_t)tile.column * outputs;

  const auto x = [&](int half) { return x_loader<HALF, X_TRANSPOSED, GROUPED>(p, tile.tokens, half); };
  const auto weights = [&](int half) {
    return weight_loader<HALF, WEIGHT_TRANSPOSED>(p, layout.interleaved, tile.tokens.expert, column, half);
  };
  tile_loader<HALF, decltype(x(0)), decltype(weights(0))> loader = {{x(0), x(1)}, {weights(0), weights(1)}};

  float sums[BLOCKS][2 * BLOCKS][4] = {};
  multiply_tile<DTYPE, X_TRANSPOSED, WEIGHT_TRANSPOSED>(sums, loader, shared_address(shared), (int)p.k);
  finish_tile(p, layout.interleaved, tile.tokens, column, sums, (float *)shared);
}

template <ffn_dtype DTYPE, int SIDE, bool WEIGHT_TRANSPOSED>
static const void *instance(bool x_transposed, bool grouped) {
  return (const void *)(grouped        ? mma_kernel<DTYPE, SIDE, false, WEIGHT_TRANSPOSED, true>
                        : x_transposed ? mma_kernel<DTYPE, SIDE, true, WEIGHT_TRANSPOSED, false>
                                       : mma_kernel<DTYPE, SIDE, false, WEIGHT_TRANSPOSED, false>);
}

template <ffn_dtype DTYPE, int SIDE>
static const void *instance(ffn_tile_layout layout, bool grouped) {
  return layout.weight_transposed ? instance<DTYPE, SIDE, true>(layout.x_transposed, grouped)
                                  : instance<DTYPE, SIDE, false>(layout.x_transposed, grouped);
}

const void *ffn_mma_kernel(ffn_dtype dtype, int side, ffn_tile_layout layout, bool grouped) {
  if (dtype == FFN_BFLOAT16)
    return side == 64 ? instance<FFN_BFLOAT16, 64>(layout, grouped) : instance<FFN_BFLOAT16, 128>(layout, grouped);
  return side == 64 ? instance<FFN_FLOAT16, 64>(layout, grouped) : instance<FFN_FLOAT16, 128>(layout, grouped);
}
