// A short k or, with AVX-512, many tokens. Bound by FMAs, or by writing the sums.
//
// Rows of the weights lie along the lanes, so sums come out as the epilogue wants them, with no lanes to add and
// nothing to transpose. x is packed as [chunk of k][token][k], and broadcast. WIDTH rows of one run of k at a time are
// widened into the first-level cache, as [k][row]. With the bfloat16 dot product, neighbours along k then share a word.
//
// Each run of products is summed in order from zero, and the runs are added in order.
#include "cpu/kernels/walk.h"

enum {
  VECTORS = REGISTERS == 32 ? 3 : 2,
  WIDTH = VECTORS * LANES,
  SUMS = REGISTERS * 3 / 4,  // vectors in a tile
  MOST_HEIGHT = SUMS / 2,    // its tokens
  UNROLLED = 4,              // for each prefetch
  CHUNK = FFN_CPU_PACKING_STEP,
  PER_WORD = TAKES_PAIRS ? 2 : 1,
};

// Between tokens, in the chunk that has this column.
FFN_INLINE int64_t x_stride(int64_t k, int64_t column) {
  return ffn_round_up(ffn_ceil_div(ffn_min(CHUNK, k - column / CHUNK * CHUNK), PER_WORD), LANES);
}

FFN_INLINE int64_t x_offset(int64_t tokens, int64_t column) {
  return (column / CHUNK * CHUNK * tokens + column % CHUNK) / PER_WORD;
}

static void pack(const ffn_cpu_piece *p) {
  const int64_t columns = p->end - p->begin, stride = x_stride(p->k, p->begin);
  float *packed = p->packed + x_offset(p->tokens, p->begin);
#if TAKES_PAIRS
  for (int64_t token = 0; token < p->tokens; token++)
    for (int64_t column = 0; column < columns; column += 2 * LANES)
      vec_store_floats(
          packed + token * stride + column / 2,
          vec_gather_pairs(operand_at(FFN_BFLOAT16, p->x, token, column).data, p->x.column_stride, columns - column));
#else
  widen(p->x_dtype, p->x, p->tokens, columns, packed, stride);
#endif
}

#if TAKES_PAIRS
static void widen_weights(const ffn_cpu_block *block, ffn_cpu_area area, float *to) {
  const ffn_operand weights = native_weights(FFN_BFLOAT16, block, area.row, area.column);
  for (int64_t row = 0; row < area.rows; row += LANES) {
    const int64_t rows = ffn_min(LANES, area.rows - row);
    for (int64_t column = 0; weights.row_stride == 1 && column < area.columns; column += 2) {
      const vec even = vec_gather(FFN_BFLOAT16, operand_at(FFN_BFLOAT16, weights, row, column).data, 1, rows);
      const vec odd = vec_gather(FFN_BFLOAT16, operand_at(FFN_BFLOAT16, weights, row, column + 1).data, 1,
                                 column + 1 < area.columns ? rows : 0);
      vec_store_floats(to + column / 2 * WIDTH + row, vec_join_bfloat16(even, odd));
    }
    for (int64_t column = 0; weights.row_stride != 1 && column < area.columns; column += 2 * LANES) {
      vec square[LANES];
      UNROLL
      for (int i = 0; i < LANES; i++)
        square[i] = vec_gather_pairs(operand_at(FFN_BFLOAT16, weights, row + i, column).data, weights.column_stride,
                                     i < rows ? area.columns - column : 0);
      vec_transpose(square);
      UNROLL
      for (int i = 0; i < LANES; i++) vec_store_floats(to + (column / 2 + i) * WIDTH + row, square[i]);
    }
  }
}
#else
static void widen_weights(const ffn_cpu_block *block, ffn_cpu_area area, float *to) {
  const ffn_dtype dtype = native_dtype(block);
  widen(dtype, ffn_transposed(native_weights(dtype, block, area.row, area.column)), area.columns, area.rows, to, WIDTH);
}
#endif

// Some widened weights, and where all tokens' x and sums for them begin.
typedef struct {
  const float *weights, *x;
  int64_t words, x_stride;
  float *sums;
  int64_t sums_stride;
  bool is_first;  // of the runs
} sliver;

FFN_INLINE void multiply_word(int height, int vectors, const sliver *s, const float *x, int64_t word,
                              vec sums[][VECTORS]) {
  UNROLL
  for (int t = 0; t < height; t++) {
    UNROLL
    for (int v = 0; v < vectors; v++)
      vec_accumulate(&sums[t][v], vec_splat(x[t * s->x_stride + word]),
                     vec_load_floats(s->weights + word * WIDTH + (int64_t)v * LANES));
  }
}

FFN_INLINE void multiply_tile(int height, int vectors, const sliver *s, int64_t token, prefetcher *ahead) {
  const float *x = s->x + token * s->x_stride;
  vec sums[MOST_HEIGHT][VECTORS];
  UNROLL
  for (int i = 0; i < height * vectors; i++) sums[i / vectors][i % vectors] = vec_zero();
  int64_t word = 0;
  for (; word + UNROLLED <= s->words; word += UNROLLED) {
    prefetch_next(ahead);
    UNROLL
    for (int i = 0; i < UNROLLED; i++) multiply_word(height, vectors, s, x, word + i, sums);
  }
  for (; word < s->words; word++) multiply_word(height, vectors, s, x, word, sums);
  UNROLL
  for (int i = 0; i < height * vectors; i++) {
    float *total = s->sums + (token + i / vectors) * s->sums_stride + i % vectors * LANES;
    vec sum = sums[i / vectors][i % vectors];
    if (!s->is_first) sum += vec_load_floats(total);
    vec_store_floats(total, sum);
  }
}

FFN_INLINE void multiply_tiles(int vectors, sliver s, int64_t tokens, prefetcher *ahead) {
  prefetcher local = *ahead;
  int64_t token = 0;
  const int height = vectors == 1 ? MOST_HEIGHT : SUMS / vectors, low = (height + 2) / 3;
  for (; token + height <= tokens; token += height) multiply_tile(height, vectors, &s, token, &local);
  for (; token + low <= tokens; token += low) multiply_tile(low, vectors, &s, token, &local);
  for (; token < tokens; token++) multiply_tile(1, vectors, &s, token, &local);
  *ahead = local;
}

static void multiply(const ffn_cpu_block *block) {
  const int64_t run = ffn_products_in_a_run(block->k);
  for (walk w = walk_begin(block, WIDTH, run, X_SPAN_BYTES * PER_WORD / (4 * block->tokens)), next; w.column < block->k;
       w = next) {
    next = walk_next(block, w);
    prefetcher ahead = prefetcher_for(block, next);
    for (int64_t row = w.row; row < w.row + w.rows; row += WIDTH) {
      const ffn_cpu_area area = {row, w.column, ffn_min(WIDTH, block->rows - row), w.depth};
      widen_weights(block, area, block->scratch);
      const sliver s = {.weights = block->scratch,
                        .x = (const float *)block->packed_x + x_offset(block->tokens, w.column),
                        .words = ffn_ceil_div(w.depth, PER_WORD),
                        .x_stride = x_stride(block->k, w.column),
                        .sums = block->sums + row,
                        .sums_stride = block->sums_stride,
                        .is_first = w.column == 0};
      UNROLL
      for (int vectors = 1; vectors <= VECTORS; vectors++)
        if (vectors == ffn_ceil_div(area.rows, LANES)) multiply_tiles(vectors, s, block->tokens, &ahead);
    }
    while (ahead.runs) prefetch_next(&ahead);  // what few tokens had no time for
  }
}

const ffn_cpu_kernel SIMD(ffn_cpu_outer) = {
    .row_multiple = 32, .token_multiple = 1, .pack = pack, .multiply = multiply};
