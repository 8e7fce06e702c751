// Many tokens against weights with any strides. Bound by FMAs.
//
// Tokens lie along the lanes: x is packed as floats, [chunk of k][panel of tokens][k][token], and stays in the
// second-level cache. HEIGHT rows of weights at a time are widened into the first-level cache and broadcast, so the
// usual layout needs no transposition. Sums gather as [row][token] and are transposed at the end.
//
// Each chunk of k is summed in order from zero, and the chunks are added in order.
#include "cpu/kernels/walk.h"

enum {
  HEIGHT = REGISTERS == 16 ? 6 : 12,
  VECTORS = 2,
  PANEL = VECTORS * LANES,
  CHUNK = FFN_CPU_PACKING_STEP,
  X_SPAN_BYTES = 256 << 10,  // half of a small second-level cache
  ROW_STRIDE = CHUNK + 16,   // of widened weights; not a power of two, to spread them over the cache's sets
};
_Static_assert((int)ROW_STRIDE <= FFN_CPU_SCRATCH_ROW && FFN_CPU_MAX_ROWS % HEIGHT == 0, "the scratch holds a block");

static void pack(ffn_dtype dtype, ffn_operand x, int64_t tokens, int64_t k, int64_t begin, int64_t end, void *packed) {
  const int64_t padded = ffn_round_up(tokens, LANES);
  for (int64_t column = begin; column < end; column += CHUNK) {
    const int64_t depth = ffn_min(CHUNK, k - column);
    for (int64_t token = 0; token < tokens; token += PANEL) SIMD(ffn_cpu_widen)
    (dtype, ffn_transposed(operand_at(dtype, x, token, column - begin)), depth, ffn_min(PANEL, tokens - token),
     (float *)packed + column * padded + token * depth, ffn_min(PANEL, padded - token));
  }
}

FFN_INLINE void multiply_step(int vectors, const float *weights, const float *x, vec sums[][VECTORS]) {
  UNROLL
  for (int r = 0; r < HEIGHT; r++) {
    UNROLL
    for (int v = 0; v < vectors; v++)
      vec_accumulate(&sums[r][v], vec_splat(weights[r * ROW_STRIDE]), vec_load_floats(x + v * LANES));
  }
}

FFN_INLINE void multiply_tile(int vectors, const float *weights, const float *x, int64_t depth, float *totals,
                              int64_t totals_stride, prefetcher *ahead) {
  enum { UNROLLED = LANES == 16 ? 2 : 4 };  // for each prefetch
  vec sums[HEIGHT][VECTORS];
  UNROLL
  for (int i = 0; i < HEIGHT * vectors; i++) sums[i / vectors][i % vectors] = vec_zero();
  int64_t column = 0;
  for (; column + UNROLLED <= depth; column += UNROLLED) {
    prefetch_next(ahead);
    UNROLL
    for (int i = 0; i < UNROLLED; i++)
      multiply_step(vectors, weights + column + i, x + (column + i) * vectors * LANES, sums);
  }
  for (; column < depth; column++) multiply_step(vectors, weights + column, x + column * vectors * LANES, sums);
  UNROLL
  for (int i = 0; i < HEIGHT * vectors; i++) {
    float *total = totals + i / vectors * totals_stride + i % vectors * LANES;
    vec_store_floats(total, vec_load_floats(total) + sums[i / vectors][i % vectors]);
  }
}

// HEIGHT widened rows against all tokens, over one chunk.
static __attribute__((noinline)) void multiply_strip(const float *weights, const float *x, int64_t depth,
                                                     int64_t tokens, float *totals, prefetcher *ahead) {
  prefetcher local = *ahead;
  int64_t token = 0;
  for (; token + PANEL <= tokens; token += PANEL)
    multiply_tile(VECTORS, weights, x + token * depth, depth, totals + token, tokens, &local);
  if (token < tokens) multiply_tile(1, weights, x + token * depth, depth, totals + token, tokens, &local);
  *ahead = local;
}

static void multiply(const ffn_cpu_block *block) {
  const int64_t tokens = ffn_round_up(block->tokens, LANES), padded_rows = ffn_round_up(block->rows, HEIGHT);
  float *totals = block->scratch, *widened = totals + padded_rows * tokens;
  memset(totals, 0, (size_t)(padded_rows * tokens) * sizeof(float));

  for (walk w = walk_begin(block, HEIGHT, CHUNK, X_SPAN_BYTES / (4 * tokens)), next; w.column < block->k; w = next) {
    SIMD(ffn_cpu_widen)
    (block->dtype, operand_at(block->dtype, block->weight, w.row, w.column), w.rows, w.depth, widened, ROW_STRIDE);
    for (int64_t row = w.rows; row < w.height; row++)
      memset(widened + row * ROW_STRIDE, 0, (size_t)w.depth * sizeof(float));

    next = walk_next(block, w);
    prefetcher ahead = prefetcher_for(block, next);
    for (int64_t row = 0; row < w.rows; row += HEIGHT)
      multiply_strip(widened + row * ROW_STRIDE, (const float *)block->packed_x + w.column * tokens, w.depth, tokens,
                     totals + (w.row + row) * tokens, &ahead);
  }
  deliver_transposed(block, totals, tokens);
}

const ffn_cpu_kernel SIMD(ffn_cpu_panel) = {
    .row_multiple = 24, .token_multiple = LANES, .pack = pack, .multiply = multiply};
