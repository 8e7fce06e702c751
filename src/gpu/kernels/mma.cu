// Many tokens of a 16-bit type on Ampere, Ada and chips after Hopper. Bound by mma.sync.
//
// A block of four warps owns a square tile, and each warp a quarter of it. Three stages of 64 inputs arrive by
// cp.async, in rows of 128 bytes whose 16-byte chunks are swizzled against bank conflicts: 96 KB at most, which sm_86
// can give. Each sum adds its products in order of k.
#include "gpu/fragments.cuh"
#include "gpu/kernels/tiles.h"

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

// The same for a group's tokens, which lie anywhere.
template <int HALF>
struct half_gatherer {
  using dense = half_loader<HALF, false>;
  const char *source;
  uint32_t row_bytes, target;
  int rows[HALF / dense::LINES];  // negative where there is no token

  __device__ half_gatherer(const ffn_product &p, int half, const row_span &tokens)
      : source((const char *)p.x.data + 2 * dense::own_input()),
        row_bytes(2 * (uint32_t)p.x.row_stride),
        target(chunk_offset<false>(half * HALF + dense::own_row(), dense::own_input())) {
    UNROLL
    for (int i = 0; i < FFN_COUNT(rows); i++) {
      const int token = half * HALF + i * dense::LINES + dense::own_row();
      rows[i] = token < tokens.count ? (int)tokens.x_row(p, token) : -1;
    }
  }

  __device__ void load_next(uint32_t stage, int inputs_left) {
    UNROLL
    for (int i = 0; i < FFN_COUNT(rows); i++)
      if (rows[i] >= 0)
        copy_or_zero_async(stage + target + i * dense::LINES * ROW_BYTES,
                           source + (uint64_t)(uint32_t)rows[i] * row_bytes, dense::own_input() < inputs_left);
    source += ROW_BYTES;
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

template <ffn_dtype DTYPE, int SIDE, bool X_TRANSPOSED, bool WEIGHT_TRANSPOSED, bool GROUPED>
static __global__ void __launch_bounds__(FFN_MMA_THREADS, 2)
    mma_kernel(const __grid_constant__ ffn_product p, const ffn_tile_layout layout) {
  constexpr int HALF = SIDE / 2, BLOCKS = HALF / 16, OPERAND_BYTES = SIDE * ROW_BYTES, STEPS = FFN_TILE_DEPTH / 16;
  extern __shared__ __align__(128) char shared[];
  const int outputs = SIDE / ffn_weight_count(&p);
  const block_tile tile = tile_of_block<GROUPED>(p, SIDE, outputs);
  if (tile.tokens.count == 0) return;
  const int64_t column = (int64_t)tile.column * outputs;

  using weight_loader = half_loader<HALF, WEIGHT_TRANSPOSED>;
  const auto weight_half = [&](int half) {
    return layout.interleaved
               ? weight_loader(weight_of_half(p, 0, tile.tokens.expert), half, 2 * column + half * HALF, 2 * p.n)
               : weight_loader(weight_of_half(p, half, tile.tokens.expert), half,
                               first_row_of_half(p, half, column, HALF), p.n);
  };
  const auto x_half = [&](int half) {
    if constexpr (GROUPED)
      return half_gatherer<HALF>(p, half, tile.tokens);
    else
      return half_loader<HALF, X_TRANSPOSED>(p.x, half, tile.tokens.first + half * HALF, p.m);
  };
  decltype(x_half(0)) x_loaders[2] = {x_half(0), x_half(1)};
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
    finish_halves(p, tile.tokens, item / FOURS, column + item % FOURS * 4, HALF, first[0], first[FOURS]);
  }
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
