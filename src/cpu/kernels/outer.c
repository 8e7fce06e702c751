// A short k or, with AVX-512, few outputs or many tokens. Bound by FMAs, or by writing the results.
//
// Rows of the weights lie along the lanes and x is broadcast, so sums come out as the output wants them, with no lanes
// to add and nothing to transpose. The weights are widened into the first-level cache a sliver at a time; see
// slivers.h. Where k is short, that cache holds a panel of several, so that the results are written in long runs.
//
// Each run of products is summed in order from zero. The runs of a sliver are added in order, and so are the slivers.
#include "cpu/kernels/slivers.h"
#include "cpu/kernels/walk.h"

enum {
  SUMS = REGISTERS * 3 / 4,  // vectors in a tile
  MOST_HEIGHT = SUMS / 2,    // its tokens
  UNROLLED = 4,              // for each prefetch
  DEPTH = 128 * PER_WORD,    // of a sliver, unless a run is longer
  PANEL_WORDS = 6 << 10,
  MOST_PANEL_ROWS = 32 * WIDTH,
};
_Static_assert(DEPTH >= (int)FFN_CPU_SHORT_K, "a block of any width leaves its sums alone");

static void pack(const ffn_cpu_piece *p) {
  widen_x(p->x_dtype, p->x, p->tokens, p->end - p->begin, p->packed + x_offset(p->tokens, p->begin),
          x_stride(p->k, p->begin));
}

// Some slivers, and where all tokens' x and results for them begin.
typedef struct {
  const float *weights, *biases;
  const char *x;
  int64_t x_stride;  // in bytes, since pairs may begin at any element
  int64_t tokens, rows, words, run_words;
  const float *earlier;  // the sums over the columns before these, if there are any
  int64_t earlier_stride;
  vec *parked;  // a tile's earlier runs
  void *out;    // the output, or the block's sums
  ffn_dtype out_dtype;
  int64_t out_stride;
} panel;

FFN_INLINE void multiply_word(int height, int vectors, const float *weights, const char *x, int64_t x_stride,
                              int64_t word, vec sums[][VECTORS]) {
  UNROLL
  for (int t = 0; t < height; t++) {
    float input = 0;
    memcpy(&input, x + t * x_stride + word * (int64_t)sizeof input, sizeof input);
    UNROLL
    for (int v = 0; v < vectors; v++)
      vec_accumulate(&sums[t][v], vec_splat(input), vec_load_floats(weights + word * WIDTH + (int64_t)v * LANES));
  }
}

FFN_INLINE void sum_run(int height, int vectors, const float *weights, const char *x, int64_t x_stride, int64_t word,
                        int64_t end, vec sums[][VECTORS], prefetcher *ahead) {
  UNROLL
  for (int t = 0; t < height; t++) {
    UNROLL
    for (int v = 0; v < vectors; v++) sums[t][v] = vec_zero();
  }
  for (; word + UNROLLED <= end; word += UNROLLED) {
    prefetch_next(ahead);
    UNROLL
    for (int i = 0; i < UNROLLED; i++) multiply_word(height, vectors, weights, x, x_stride, word + i, sums);
  }
  for (; word < end; word++) multiply_word(height, vectors, weights, x, x_stride, word, sums);
}

FFN_INLINE void add_rows(int height, int vectors, const float *row, int64_t stride, vec sums[][VECTORS]) {
  UNROLL
  for (int t = 0; t < height; t++, row += stride) {
    UNROLL
    for (int v = 0; v < vectors; v++) vec_add_to(&sums[t][v], vec_load_floats(row + (int64_t)v * LANES));
  }
}

FFN_INLINE void write_tile(ffn_dtype dtype, int height, int vectors, const panel *p, int64_t token, int64_t row,
                           vec sums[][VECTORS]) {
  char *out = ffn_element(p->out, dtype, token * p->out_stride + row);
  const int64_t last = (vectors - 1) * (int64_t)LANES, count = last + ffn_min(ffn_max(p->rows - row - last, 1), LANES);
  const int64_t stride = p->out_stride;
  UNROLL
  for (int t = 0; t < height; t++, out = ffn_element(out, dtype, stride)) {
    UNROLL
    for (int64_t v = 0; v < vectors; v += 2)
      vec_store_two(dtype, ffn_element(out, dtype, v * LANES), sums[t][v], sums[t][ffn_min(v + 1, vectors - 1)],
                    count - v * LANES);
  }
}

FFN_INLINE void multiply_tile(int height, int vectors, const panel *p, int64_t token, int64_t row, prefetcher *ahead) {
  const float *weights = p->weights + row * p->words;
  const char *x = p->x + token * p->x_stride;
  vec sums[MOST_HEIGHT][VECTORS];
  for (int64_t word = 0;; word += p->run_words) {
    const int64_t end = ffn_min(word + p->run_words, p->words);
    sum_run(height, vectors, weights, x, p->x_stride, word, end, sums, ahead);
    if (word > 0) add_rows(height, vectors, (const float *)p->parked, (int64_t)vectors * LANES, sums);
    if (end == p->words) break;
    UNROLL
    for (int t = 0; t < height; t++) {
      UNROLL
      for (int v = 0; v < vectors; v++) p->parked[t * vectors + v] = sums[t][v];
    }
  }
  if (p->earlier) add_rows(height, vectors, p->earlier + token * p->earlier_stride + row, p->earlier_stride, sums);
  if (p->biases) add_rows(height, vectors, p->biases + row, 0, sums);
  WITH_DTYPE(write_tile, p->out_dtype, height, vectors, p, token, row, sums);
}

// The slivers of rows [begin, end), from `token` on. Returns the first of the tokens that are too few for a tile.
FFN_INLINE int64_t multiply_tiles(int height, int vectors, const panel *p, int64_t token, int64_t begin, int64_t end,
                                  prefetcher *ahead) {
  prefetcher local = *ahead;
  for (; token + height <= p->tokens; token += height)
    for (int64_t row = begin; row < end; row += WIDTH) multiply_tile(height, vectors, p, token, row, &local);
  *ahead = local;
  return token;
}

// The tokens that tall tiles leave take one or two low ones, since a very low tile would wait for its own sums. Each
// height has its own function, or GCC would spill those.
enum { TALL = 0, MOST_LOW = 6 };
FFN_INLINE int tall_height(int vectors) { return vectors == 1 ? MOST_HEIGHT : SUMS / vectors; }
FFN_INLINE bool tile_exists(int height, int vectors) { return vectors <= VECTORS && height < tall_height(vectors); }

typedef int64_t tile_loop(const panel *p, int64_t token, int64_t begin, int64_t end, prefetcher *ahead);
#define FOR_EACH_HEIGHT(X, v) X(v, TALL) X(v, 1) X(v, 2) X(v, 3) X(v, 4) X(v, 5) X(v, 6)
#define FOR_EACH_TILE(X) FOR_EACH_HEIGHT(X, 1) FOR_EACH_HEIGHT(X, 2) FOR_EACH_HEIGHT(X, 3) FOR_EACH_HEIGHT(X, 4)
#define DEFINE_LOOP(vectors, height)                                                                                 \
  static int64_t tiles_##vectors##_##height(const panel *p, int64_t token, int64_t begin, int64_t end,               \
                                            prefetcher *ahead) {                                                     \
    if (!tile_exists(height, vectors)) return 0;                                                                     \
    return multiply_tiles((height) == TALL ? tall_height(vectors) : (height), vectors, p, token, begin, end, ahead); \
  }
#define LIST_LOOP(vectors, height) tiles_##vectors##_##height,
FOR_EACH_TILE(DEFINE_LOOP)

static void multiply_slivers(const panel *p, int64_t vectors, int64_t begin, int64_t end, prefetcher *ahead) {
  static tile_loop *const all_loops[] = {FOR_EACH_TILE(LIST_LOOP)};
  tile_loop *const *loops = &all_loops[(vectors - 1) * (MOST_LOW + 1)];
  for (int64_t token = loops[TALL](p, 0, begin, end, ahead); token < p->tokens;) {
    const int64_t left = p->tokens - token;
    const int64_t height = left <= MOST_LOW ? left : ffn_ceil_div(left, 2);
    token = loops[height](p, token, begin, end, ahead);
  }
}

static void multiply_panel(const panel *p, prefetcher *ahead) {
  const int64_t vectors = ffn_ceil_div(p->rows, LANES), whole = vectors / VECTORS * WIDTH;
  if (whole) multiply_slivers(p, VECTORS, 0, whole, ahead);
  if (vectors % VECTORS) multiply_slivers(p, vectors % VECTORS, whole, p->rows, ahead);
}

// An x that was not packed is read where it lies if it consists of whole words, and else widened into `spare`.
static void find_x(const ffn_cpu_block *block, ffn_cpu_area area, float *spare, panel *p) {
  const ffn_dtype dtype = block->x_dtype;
  p->x_stride = x_stride(block->k, area.column) * (int64_t)sizeof(float);
  if (block->packed_x) {
    p->x = (const char *)((const float *)block->packed_x + x_offset(block->tokens, area.column));
    return;
  }
  const ffn_operand x = operand_at(dtype, block->x, 0, area.column);
  if (TAKES_PAIRS ? area.columns % 2 == 0 : dtype == FFN_FLOAT32) {
    p->x = x.data;
    p->x_stride = x.row_stride * ffn_dtype_bytes(dtype);
    return;
  }
  widen_x(dtype, x, block->tokens, area.columns, spare, x_stride(block->k, area.column));
  p->x = (const char *)spare;
}

static panel widen_panel(const ffn_cpu_block *block, ffn_cpu_area area) {
  vec *parked = block->scratch;
  float *biases = (float *)(parked + SUMS), *weights = biases + ffn_round_up(area.rows, WIDTH);
  panel p = {.weights = weights,
             .tokens = block->tokens,
             .rows = ffn_round_up(area.rows, LANES),
             .words = ffn_ceil_div(area.columns, PER_WORD),
             .run_words = ffn_products_in_a_run(block->k) / PER_WORD,
             .earlier = area.column ? block->sums + area.row : NULL,
             .earlier_stride = block->sums_stride,
             .parked = parked,
             .out = block->sums + area.row,
             .out_dtype = FFN_FLOAT32,
             .out_stride = block->sums_stride};
  for (int64_t row = 0; row < area.rows; row += WIDTH)
    widen_weights(block, (ffn_cpu_area){area.row + row, area.column, ffn_min(WIDTH, area.rows - row), area.columns},
                  weights + row * p.words);
  find_x(block, area, weights + ffn_round_up(area.rows, WIDTH) * p.words, &p);

  const ffn_cpu_output *output = block->output;
  if (!output || area.column + area.columns < block->k) return p;
  p.rows = area.rows;
  p.out = ffn_element(output->data, output->dtype, area.row);
  p.out_dtype = output->dtype;
  p.out_stride = output->stride;
  const ffn_addend *bias = &output->bias;
  if (!bias->data) return p;
  const ffn_operand all = {bias->data, bias->column_stride, bias->column_stride};
  widen(bias->dtype, operand_at(bias->dtype, all, 0, area.row), 1, area.rows, biases, 0);
  p.biases = biases;
  return p;
}

static int64_t panel_rows(int64_t k) {
  if (k > DEPTH) return WIDTH;
  return ffn_min(ffn_max(PANEL_WORDS / WIDTH / ffn_ceil_div(k, PER_WORD), 1) * WIDTH, MOST_PANEL_ROWS);
}

static void multiply(const ffn_cpu_block *block) {
  const int64_t height = panel_rows(block->k), depth = ffn_max(ffn_products_in_a_run(block->k), DEPTH);
  if (block->rows <= height && block->k <= depth) {  // a small call would notice the walk
    const panel p = widen_panel(block, (ffn_cpu_area){0, 0, block->rows, block->k});
    multiply_panel(&p, &(prefetcher){0});
    return;
  }
  for (walk w = walk_begin(block, height, depth, X_SPAN_BYTES * PER_WORD / (4 * block->tokens)), next;
       w.column < block->k; w = next) {
    next = walk_next(block, w);
    prefetcher ahead = prefetcher_for(block, next);
    for (int64_t row = w.row; row < w.row + w.rows; row += height) {
      const panel p = widen_panel(block, (ffn_cpu_area){row, w.column, ffn_min(height, block->rows - row), w.depth});
      multiply_panel(&p, &ahead);
    }
    while (ahead.runs) prefetch_next(&ahead);  // what few tokens had no time for
  }
}

const ffn_cpu_kernel SIMD(ffn_cpu_outer) = {.row_multiple = 32,
                                            .token_multiple = 1,
                                            .takes_unpacked_x = true,
                                            .writes_output = true,
                                            .pack = pack,
                                            .multiply = multiply};
