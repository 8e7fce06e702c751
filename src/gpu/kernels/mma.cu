// Many tokens of a 16-bit type on Ampere, Ada and chips after Hopper. Bound by mma.sync.
//
// A block of four warps owns a square tile, and each warp a quarter of it. Three stages of 64 inputs arrive by
// cp.async, in rows of 128 bytes whose 16-byte chunks are swizzled against bank conflicts: 96 KB at most, which sm_86
// can give. Each sum adds its products in order of k.
#include "gpu/fragments.cuh"
#include "gpu/kernels/tiles.h"
#include "gpu/tile_order.cuh"

constexpr int ROW_BYTES = 2 * FFN_TILE_DEPTH;

// Where the chunk that starts at (row, input) lies in an operand's stage. A transposed operand is kept as it comes, in
// squares of 64 inputs by 64 rows.
template <bool TRANSPOSED>
DEVICE uint32_t chunk_offset(int row, int input) {
  const int line = TRANSPOSED ? row / 64 * 64 + input : row, chunk = (TRANSPOSED ? row % 64 : input) / 8;
  return line * ROW_BYTES + (chunk ^ line % 8) * 16;
}

// One thread's share in copying half of an operand's tile, stage by stage. What lies outside the matrix becomes zero.
template <int HALF, bool TRANSPOSED>
struct half_loader {
  static constexpr int CHUNKS = (TRANSPOSED ? HALF : FFN_TILE_DEPTH) / 8, LINES = FFN_MMA_THREADS / CHUNKS;
  const char *source;
  int64_t line_bytes;
  int rows_left;
  uint32_t target;

  DEVICE int own_row() { return TRANSPOSED ? threadIdx.x % CHUNKS * 8 : threadIdx.x / CHUNKS; }
  DEVICE int own_input() { return TRANSPOSED ? threadIdx.x / CHUNKS : threadIdx.x % CHUNKS * 8; }

  __device__ half_loader(ffn_operand matrix, int half, int64_t first_row, int64_t rows) {
    if (TRANSPOSED) matrix.row_stride = 1;
    source = (const char *)address_in(FFN_FLOAT16, matrix, first_row + own_row(), own_input());
    line_bytes = 2 * (TRANSPOSED ? matrix.column_stride : matrix.row_stride);
    rows_left = (int)(rows - first_row) - own_row();
    target = chunk_offset<TRANSPOSED>(half * HALF + own_row(), own_input());
  }

  __device__ void load_next(uint32_t stage, int inputs_left) {
    inputs_left -= own_input();
    const int bytes = 2 * max(min(TRANSPOSED ? rows_left : inputs_left, 8), 0);
    UNROLL
    for (int line = 0; line < (TRANSPOSED ? FFN_TILE_DEPTH : HALF); line += LINES)
      copy_async(stage + target + line * ROW_BYTES, source + line * line_bytes,
                 line < (TRANSPOSED ? inputs_left : rows_left) ? bytes : 0);
    source += TRANSPOSED ? FFN_TILE_DEPTH * line_bytes : ROW_BYTES;
  }
};

// 16 rows by 16 inputs, as four matrices: first down the rows for x, and first along the inputs for weights.
template <bool TRANSPOSED, bool ROWS_FIRST>
DEVICE uint4 load_fragments(uint32_t stage, int row, int input) {
  const int lane = threadIdx.x % WARP, first = lane / 8 % 2 * 8, second = lane / 16 * 8;
  row += (ROWS_FIRST ? first : second) + (TRANSPOSED ? 0 : lane % 8);
  input += (ROWS_FIRST ? second : first) + (TRANSPOSED ? lane % 8 : 0);
  return load_matrices<TRANSPOSED>(stage + chunk_offset<TRANSPOSED>(row, input));
}

template <ffn_dtype DTYPE, int SIDE, bool X_TRANSPOSED, bool WEIGHT_TRANSPOSED>
static __global__ void __launch_bounds__(FFN_MMA_THREADS, 2)
    mma_kernel(const __grid_constant__ ffn_product p, const ffn_tile_layout layout) {
  constexpr int HALF = SIDE / 2, BLOCKS = HALF / 16, OPERAND_BYTES = SIDE * ROW_BYTES, STEPS = FFN_TILE_DEPTH / 16;
  extern __shared__ __align__(128) char shared[];
  const uint32_t token_tiles = (uint32_t)ffn_ceil_div(p.m, SIDE);
  const tile_position tile = tile_at(blockIdx.x, token_tiles, gridDim.x / token_tiles, 16);
  const int64_t token = (int64_t)tile.row * SIDE, column = (int64_t)tile.column * (SIDE / ffn_weight_count(&p));

  using weight_loader = half_loader<HALF, WEIGHT_TRANSPOSED>;
  const auto weight_half = [&](int half) {
    return layout.interleaved
               ? weight_loader(p.weight[0], half, 2 * column + half * HALF, 2 * p.n)
               : weight_loader(weight_of_half(p, half), half, first_row_of_half(p, half, column, HALF), p.n);
  };
  half_loader<HALF, X_TRANSPOSED> x_loaders[2] = {{p.x, 0, token, p.m}, {p.x, 1, token + HALF, p.m}};
  weight_loader weight_loaders[2] = {weight_half(0), weight_half(1)};
  const auto stage_at = [&](int stage) { return shared_address(shared) + stage * 2 * OPERAND_BYTES; };
  const auto load_stage = [&](int stage, int inputs_left) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      x_loaders[half].load_next(stage_at(stage), inputs_left);
      weight_loaders[half].load_next(stage_at(stage) + OPERAND_BYTES, inputs_left);
    }
    commit_copies();
  };

  const int own_token = threadIdx.x / WARP / 2 * HALF, own_row = threadIdx.x / WARP % 2 * HALF;
  uint4 x[2][BLOCKS], weights[2][BLOCKS];
  const auto load_step = [&](int stage, int step) {
    UNROLL
    for (int i = 0; i < BLOCKS; i++) {
      x[step % 2][i] = load_fragments<X_TRANSPOSED, true>(stage_at(stage), own_token + 16 * i, 16 * step);
      weights[step % 2][i] =
          load_fragments<WEIGHT_TRANSPOSED, false>(stage_at(stage) + OPERAND_BYTES, own_row + 16 * i, 16 * step);
    }
  };

  UNROLL
  for (int stage = 0; stage < FFN_MMA_STAGES; stage++) load_stage(stage, (int)p.k - stage * FFN_TILE_DEPTH);
  wait_for_copies<FFN_MMA_STAGES - 1>();
  __syncthreads();
  load_step(0, 0);

  float sums[BLOCKS][2 * BLOCKS][4] = {};
  for (int left = (int)p.k, stage = 0; left > 0; left -= FFN_TILE_DEPTH) {
    UNROLL
    for (int step = 0; step < STEPS; step++) {
      const int drained = stage;
      if (step == STEPS - 1) {  // the last step's fragments are in registers, so the stage is free
        wait_for_copies<FFN_MMA_STAGES - 2>();
        __syncthreads();
        stage = stage == FFN_MMA_STAGES - 1 ? 0 : stage + 1;
      }
      load_step(stage, (step + 1) % STEPS);
      if (step == STEPS - 1) load_stage(drained, left - FFN_MMA_STAGES * FFN_TILE_DEPTH);
      UNROLL
      for (int i = 0; i < BLOCKS; i++) {
        UNROLL
        for (int j = 0; j < BLOCKS; j++) {
          const uint4 w = weights[step % 2][j];
          multiply_16x8<DTYPE>(sums[i][2 * j], x[step % 2][i], w.x, w.y);
          multiply_16x8<DTYPE>(sums[i][2 * j + 1], x[step % 2][i], w.z, w.w);
        }
      }
    }
  }
  wait_for_copies<0>();
  __syncthreads();

  constexpr int PITCH = SIDE + 8, FOURS = HALF / 4;
  float *staged = (float *)shared;
  UNROLL
  for (int i = 0; i < BLOCKS; i++) {
    UNROLL
    for (int j = 0; j < 2 * BLOCKS; j++)
      stage_fragment(staged + (own_token + 16 * i) * PITCH, PITCH, HALF, layout.interleaved, own_row / 8 + j,
                     sums[i][j]);
  }
  __syncthreads();
  ROLLED
  for (int item = threadIdx.x; item < SIDE * FOURS; item += FFN_MMA_THREADS) {
    const four *first = (const four *)(staged + item / FOURS * PITCH) + item % FOURS;
    finish_halves(p, token + item / FOURS, column + item % FOURS * 4, HALF, first[0], first[FOURS]);
  }
}

template <ffn_dtype DTYPE, int SIDE>
static const void *instance(ffn_tile_layout layout) {
  if (layout.x_transposed)
    return (const void *)(layout.weight_transposed ? mma_kernel<DTYPE, SIDE, true, true>
                                                   : mma_kernel<DTYPE, SIDE, true, false>);
  return (const void *)(layout.weight_transposed ? mma_kernel<DTYPE, SIDE, false, true>
                                                 : mma_kernel<DTYPE, SIDE, false, false>);
}

const void *ffn_mma_kernel(ffn_dtype dtype, int side, ffn_tile_layout layout) {
  if (dtype == FFN_BFLOAT16)
    return side == 64 ? instance<FFN_BFLOAT16, 64>(layout) : instance<FFN_BFLOAT16, 128>(layout);
  return side == 64 ? instance<FFN_FLOAT16, 64>(layout) : instance<FFN_FLOAT16, 128>(layout);
}
