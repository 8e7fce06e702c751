// Many tokens against weights with any strides. Bound by FMAs.
//
// Tokens lie along the lanes: x is packed as floats, [chunk of k][panel of tokens][k][token], and stays in the
// second-level cache. HEIGHT rows of weights at a time are widened into the first-level cache and broadcast, so the
// usual layout needs no transposition. Sums gather as [row][token] and are transposed at the end.
//
// Tokens that would leave much of a panel empty are loose: they are packed as rows, [token][k], after each chunk's
// panels, and meet the same widened weights with k along the lanes. So time grows evenly with the tokens.
//
// In a panel, each run of products is summed in order from zero, and the runs are added in order. For a loose token,
// each lane does that with the chunks of k, and the lanes are added at the end.
#include "cpu/kernels/walk.h"

enum {
  HEIGHT = REGISTERS == 16 ? 6 : 12,
  VECTORS = 2,
  PANEL = VECTORS * LANES,
  GRAIN = REGISTERS == 16 ? PANEL : LANES,  // the fewest tokens whose sums keep the FMA units busy
  // Beyond this, padding costs less. With one lane, a chunk would be too long a run.
  MOST_LOOSE = LANES == 16  ? GRAIN / 2
               : LANES == 1 ? 0
                            : GRAIN * 3 / 4,
  CHUNK = FFN_CPU_PACKING_STEP,
  ROW_STRIDE = CHUNK + 16,  // of widened weights; not a power of two, to spread them over the cache's sets
};
_Static_assert(ROW_STRIDE + MOST_LOOSE * LANES <= FFN_CPU_SCRATCH_ROW && FFN_CPU_MAX_ROWS % HEIGHT == 0,
               "the scratch holds a block");

// Columns of x to prefetch ahead into the first-level cache. Intel's AVX-512 chips wait for them otherwise.
#if defined(__AVX512F__) && !defined(__AVX512BF16__)
enum { X_AHEAD = 24 };
#else
enum { X_AHEAD = 0 };
#endif

typedef struct {
  int64_t paneled, loose;  // the first includes any padding
  int64_t room;            // for both
} token_split;

FFN_INLINE token_split split_tokens(int64_t tokens, bool batch_invariant) {
  const int64_t loose = batch_invariant || tokens % GRAIN > MOST_LOOSE ? 0 : tokens % GRAIN;
  return (token_split){ffn_round_up(tokens - loose, GRAIN), loose, ffn_round_up(tokens, GRAIN)};
}

static void pack(const ffn_cpu_piece *p) {
  const token_split tokens = split_tokens(p->tokens, p->batch_invariant);
  for (int64_t column = p->begin; column < p->end; column += CHUNK) {
    const int64_t depth = ffn_min(CHUNK, p->k - column);
    const ffn_operand x = operand_at(p->x_dtype, p->x, 0, column - p->begin);
    float *chunk = p->packed + column * tokens.room;
    for (int64_t token = 0; token < tokens.paneled; token += PANEL) {
      const int64_t width = ffn_min(PANEL, tokens.paneled - token), existing = ffn_min(width, p->tokens - token);
      if (existing <= width - LANES) memset(chunk + token * depth, 0, (size_t)(width * depth) * sizeof(float));
      widen(p->x_dtype, ffn_transposed(operand_at(p->x_dtype, x, token, 0)), depth, existing, chunk + token * depth,
            width);
    }
    if (tokens.loose)
      widen(p->x_dtype, operand_at(p->x_dtype, x, tokens.paneled, 0), tokens.loose, depth,
            chunk + tokens.paneled * depth, ffn_round_up(depth, LANES));
  }
}

// A tile's x is one panel, and for a vector beyond VECTORS, the narrow panel that follows it.
FFN_INLINE const float *x_at(int vectors, const float *x, int64_t depth, int64_t column, int vector) {
  if (vector == VECTORS) return x + depth * PANEL + column * LANES;
  return x + (column * ffn_min(vectors, VECTORS) + vector) * LANES;
}

FFN_INLINE void multiply_step(int height, int vectors, const float *weights, const float *x, int64_t depth,
                              int64_t column, vec sums[][VECTORS + 1]) {
  UNROLL
  for (int v = 0; v < (X_AHEAD ? vectors : 0); v++) prefetch_to_l1(x_at(vectors, x, depth, column + X_AHEAD, v));
  UNROLL
  for (int r = 0; r < height; r++) {
    UNROLL
    for (int v = 0; v < vectors; v++)
      vec_accumulate(&sums[r][v], vec_splat(weights[r * ROW_STRIDE + column]),
                     vec_load_floats(x_at(vectors, x, depth, column, v)));
  }
}

// Columns [begin, end) of a chunk that has `depth`.
typedef struct {
  int64_t begin, end, depth;
} run;

FFN_INLINE void multiply_tile(int height, int vectors, const float *weights, const float *x, run r, float *totals,
                              int64_t totals_stride, prefetcher *ahead) {
  enum { UNROLLED = LANES == 16 ? 2 : 4 };  // for each prefetch
  vec sums[HEIGHT][VECTORS + 1];
  UNROLL
  for (int i = 0; i < height * vectors; i++) sums[i / vectors][i % vectors] = vec_zero();
  int64_t column = r.begin;
  for (; column + UNROLLED <= r.end; column += UNROLLED) {
    prefetch_next(ahead);
    UNROLL
    for (int i = 0; i < UNROLLED; i++) multiply_step(height, vectors, weights, x, r.depth, column + i, sums);
  }
  for (; column < r.end; column++) multiply_step(height, vectors, weights, x, r.depth, column, sums);
  UNROLL
  for (int i = 0; i < height * vectors; i++) {
    float *total = totals + i / vectors * totals_stride + i % vectors * LANES;
    vec_store_floats(total, vec_load_floats(total) + sums[i / vectors][i % vectors]);
  }
}

// HEIGHT widened rows against the panels, over one run. A narrow last panel shares its tiles with the one before:
// alone it needs a load for every FMA, which halves its rate on Ice Lake.
static __attribute__((noinline)) void multiply_panels(const float *weights, const float *x, run r, int64_t tokens,
                                                      float *totals, prefetcher *ahead) {
  prefetcher local = *ahead;
  const int64_t rest = GRAIN < PANEL && tokens % PANEL ? ffn_min(tokens, PANEL + LANES) : 0;
  int64_t token = 0;
  for (; token < tokens - rest; token += PANEL)
    multiply_tile(HEIGHT, VECTORS, weights, x + token * r.depth, r, totals + token, tokens, &local);
  if (rest == LANES) multiply_tile(HEIGHT, 1, weights, x, r, totals, tokens, &local);
  if (rest > LANES)
    for (int64_t row = 0; row < HEIGHT; row += HEIGHT / 2)
      multiply_tile(HEIGHT / 2, VECTORS + 1, weights + row * ROW_STRIDE, x + token * r.depth, r,
                    totals + row * tokens + token, tokens, &local);
  *ahead = local;
}

// Sums are parked as [token][HEIGHT]. `depth` is of whole vectors.
FFN_INLINE void multiply_loose_tile(int width, const float *weights, const float *x, int64_t depth, vec *parked,
                                    prefetcher *ahead) {
  vec sums[VECTORS * HEIGHT] = {0};
  for (int64_t column = 0; column < depth; column += LANES) {
    prefetch_next(ahead);
    UNROLL
    for (int r = 0; r < HEIGHT; r++) {
      UNROLL
      for (int t = 0; t < width; t++)
        vec_accumulate(&sums[t * HEIGHT + r], vec_load_floats(weights + r * ROW_STRIDE + column),
                       vec_load_floats(x + t * depth + column));
    }
  }
  UNROLL
  for (int i = 0; i < width * HEIGHT; i++) parked[i] += sums[i];
}

static __attribute__((noinline)) void multiply_loose(const float *weights, const float *x, int64_t depth,
                                                     int64_t tokens, vec *parked, prefetcher *ahead) {
  prefetcher local = *ahead;
  int64_t token = 0;
  for (; token + VECTORS <= tokens; token += VECTORS)
    multiply_loose_tile(VECTORS, weights, x + token * depth, depth, parked + token * HEIGHT, &local);
  if (token < tokens) multiply_loose_tile(1, weights, x + token * depth, depth, parked + token * HEIGHT, &local);
  *ahead = local;
}

static void multiply(const ffn_cpu_block *block) {
  const token_split tokens = split_tokens(block->tokens, block->batch_invariant);
  const int64_t padded_rows = ffn_round_up(block->rows, HEIGHT), run_length = ffn_products_in_a_run(block->k);
  vec *parked = block->scratch;
  float *totals = (float *)(parked + padded_rows * tokens.loose), *widened = totals + padded_rows * tokens.paneled;
  memset(parked, 0, (size_t)((char *)widened - (char *)parked));

  for (walk w = walk_begin(block, HEIGHT, CHUNK, X_SPAN_BYTES / (4 * tokens.room)), next; w.column < block->k;
       w = next) {
    const int64_t padded_depth = ffn_round_up(w.depth, LANES);
    decode(block, area_of(w), widened, ROW_STRIDE);
    for (int64_t row = w.rows; row < w.height; row++)
      memset(widened + row * ROW_STRIDE, 0, (size_t)padded_depth * sizeof(float));

    next = walk_next(block, w);
    prefetcher ahead = prefetcher_for(block, next);
    const float *x = (const float *)block->packed_x + w.column * tokens.room;
    for (int64_t row = 0; row < w.rows; row += HEIGHT) {
      const float *weights = widened + row * ROW_STRIDE;
      for (int64_t begin = 0; begin < w.depth; begin += run_length)
        multiply_panels(weights, x, (run){begin, ffn_min(begin + run_length, w.depth), w.depth}, tokens.paneled,
                        totals + (w.row + row) * tokens.paneled, &ahead);
      if (tokens.loose)
        multiply_loose(weights, x + tokens.paneled * w.depth, padded_depth, tokens.loose,
                       parked + (w.row + row) * tokens.loose, &ahead);
    }
  }

  deliver_transposed(block, block->tokens - tokens.loose, totals, tokens.paneled);
  for (int64_t t = 0; t < tokens.loose; t++)
    for (int64_t row = 0; row < block->rows; row++)
      block->sums[(tokens.paneled + t) * block->sums_stride + row] =
          vec_sum(parked[(row / HEIGHT * tokens.loose + t) * HEIGHT + row % HEIGHT]);
}

const ffn_cpu_kernel SIMD(ffn_cpu_panel) = {
    .row_multiple = 24, .token_multiple = GRAIN, .pack = pack, .multiply = multiply};
