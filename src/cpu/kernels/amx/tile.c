// bfloat16 on AMX, for any number of tokens and any strides. Bound by reading the weights, and with many tokens by
// loading tiles from the second-level cache.
//
// A tile is 16 lines of 16 pairs. The instruction's left operand is [line][pair], which is how dense rows lie already,
// and its right operand is [pair][line]. Weights take the side that spares them a transposition: the left if they are
// dense along k, where the sums gather as [row][token], and else the right. x is packed for the other.
//
// Each sum adds its products in order of k. The instruction treats subnormal numbers as zero.
#include "cpu/kernels/walk.h"

enum {
  SIDE = 16,
  STEP = 2 * SIDE,  // inputs in a tile
  LINE_BYTES = 64,
  TILE_FLOATS = SIDE * SIDE,
  HEIGHT = 2 * SIDE,
  CHUNK = 512,  // of 32 rows, which takes two thirds of the first-level cache
  X_SPAN_BYTES = 256 << 10,
  FEW_TOKENS = 4 * SIDE,  // whose sums for 16 rows fit four tiles
  AHEAD_TILES = 8,
};

// The tile intrinsics do not tell the compiler which memory they use.
FFN_INLINE void compiler_barrier(void) { __asm__ volatile("" ::: "memory"); }

// One column of a transposed matrix, as the low halves of 16 words.
FFN_INLINE __m512i load_column(ffn_operand from, int64_t column, int64_t rows, int64_t columns) {
  if (column >= columns) return _mm512_setzero_si512();
  const vec raised = vec_gather(FFN_BFLOAT16, operand_at(FFN_BFLOAT16, from, 0, column).data, from.row_stride, rows);
  return _mm512_srli_epi32(_mm512_castps_si512(raised), 16);
}

FFN_INLINE vec load_row(ffn_operand from, int64_t row, int64_t rows, int64_t columns) {
  if (row >= rows) return vec_zero();
  const void *source = operand_at(FFN_BFLOAT16, from, row, 0).data;
  if (from.column_stride == 1)
    return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(columns >= STEP ? ~0U : (1U << columns) - 1, source));
  float dense[SIDE] = {0};
  gather_elements(FFN_BFLOAT16, dense, source, from.column_stride, ffn_min(columns, STEP));
  return vec_load_floats(dense);
}

// Copies up to 16 rows by 32 columns into a tile, as [row][pair] or as [pair][row], and pads it with zeros.
FFN_INLINE void copy_tile(ffn_operand from, int64_t rows, int64_t columns, bool pairs_first, float *tile) {
  const bool reads_columns = llabs(from.column_stride) > llabs(from.row_stride);
  vec lines[SIDE];
  if (reads_columns) {
    UNROLL
    for (int64_t i = 0; i < SIDE; i++) {
      const __m512i odd = _mm512_slli_epi32(load_column(from, 2 * i + 1, rows, columns), 16);
      lines[i] = _mm512_castsi512_ps(_mm512_or_si512(load_column(from, 2 * i, rows, columns), odd));
    }
  } else {
    UNROLL
    for (int64_t i = 0; i < SIDE; i++) lines[i] = load_row(from, i, rows, columns);
  }
  if (reads_columns != pairs_first) vec_transpose(lines);
  UNROLL
  for (int64_t i = 0; i < SIDE; i++) vec_store_floats(tile + i * SIDE, lines[i]);
}

// Copies a matrix into tiles, `steps` of them for each 16 rows, up to `padded_rows`.
static void copy_tiles(ffn_operand from, int64_t rows, int64_t padded_rows, int64_t columns, bool pairs_first,
                       float *tiles, int64_t steps) {
  const int64_t across = ffn_ceil_div(columns, STEP), down = ffn_ceil_div(padded_rows, SIDE);
  const bool along_rows = from.column_stride == 1;  // follow the source's order in memory
  for (int64_t outer = 0; outer < (along_rows ? down : across); outer++)
    for (int64_t inner = 0; inner < (along_rows ? across : down); inner++) {
      const int64_t row = (along_rows ? outer : inner) * SIDE, column = (along_rows ? inner : outer) * STEP;
      const ffn_operand corner = operand_at(FFN_BFLOAT16, from, row, column);
      float *tile = tiles + (row / SIDE * steps + column / STEP) * TILE_FLOATS;
      const bool whole = row + SIDE <= rows && column + STEP <= columns;
      if (whole && from.column_stride == 1)
        copy_tile((ffn_operand){corner.data, from.row_stride, 1}, SIDE, STEP, pairs_first, tile);
      else if (whole && from.row_stride == 1)
        copy_tile((ffn_operand){corner.data, 1, from.column_stride}, SIDE, STEP, pairs_first, tile);
      else
        copy_tile(corner, ffn_max(rows - row, 0), columns - column, pairs_first, tile);
    }
}

static void pack(const ffn_cpu_piece *p, bool pairs_first) {
  copy_tiles(p->x, p->tokens, p->tokens, p->end - p->begin, pairs_first, p->packed + p->begin / STEP * TILE_FLOATS,
             ffn_ceil_div(p->k, STEP));
}

static void pack_for_rows(const ffn_cpu_piece *piece) { pack(piece, true); }
static void pack_for_columns(const ffn_cpu_piece *piece) { pack(piece, false); }

// copy_tiles for whole pairs of tiles whose columns are dense, in the order of the source.
static void interleave_columns(ffn_operand from, int64_t rows, int64_t columns, float *tiles, int64_t steps) {
  const __m512i low = _mm512_set_epi64(11, 10, 3, 2, 9, 8, 1, 0), high = _mm512_set_epi64(15, 14, 7, 6, 13, 12, 5, 4);
  for (int64_t column = 0; column < columns; column += 2)
    for (int64_t row = 0; row < rows; row += HEIGHT) {
      const uint16_t *source = (const uint16_t *)from.data + column * from.column_stride + row;
      const __m512i even = _mm512_loadu_si512(source), odd = _mm512_loadu_si512(source + from.column_stride);
      const __m512i a = _mm512_unpacklo_epi16(even, odd), b = _mm512_unpackhi_epi16(even, odd);
      float *line = tiles + row / SIDE * steps * TILE_FLOATS + column / 2 * SIDE;
      _mm512_storeu_si512(line, _mm512_permutex2var_epi64(a, low, b));
      _mm512_storeu_si512(line + steps * TILE_FLOATS, _mm512_permutex2var_epi64(a, high, b));
    }
}

// Where four tiles of sums lie. Distances are in floats.
typedef struct {
  float *data;
  int64_t line, next_weights, next_x;
  bool fresh;  // nothing has been added yet
} tile_sums;

FFN_INLINE void zero_sums(void) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

// Tiles 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 x. The weights stay in the first-level cache, and x streams by.
FFN_INLINE void multiply_tiles(bool weights_left, bool two_panels, const float *w, const float *x, int64_t x_panel,
                               int64_t steps, tile_sums sums, prefetcher *ahead, int64_t prefetches) {
#define MULTIPLY(sum, weights, tokens)    \
  if (weights_left)                       \
    _tile_dpbf16ps(sum, weights, tokens); \
  else                                    \
    _tile_dpbf16ps(sum, tokens, weights)
  const int64_t pitch = sums.line * (int64_t)sizeof(float);
  float *lower = sums.data + sums.next_weights;
  if (sums.fresh) {
    zero_sums();
  } else {
    _tile_stream_loadd(0, sums.data, pitch);
    if (two_panels) _tile_stream_loadd(1, sums.data + sums.next_x, pitch);
    _tile_stream_loadd(2, lower, pitch);
    if (two_panels) _tile_stream_loadd(3, lower + sums.next_x, pitch);
  }
  for (int64_t step = 0; step < steps; step++, w += TILE_FLOATS, x += TILE_FLOATS) {
    _tile_loadd(4, w, LINE_BYTES);
    _tile_stream_loadd(6, x, LINE_BYTES);
    MULTIPLY(0, 4, 6);
    if (two_panels) {
      _tile_stream_loadd(7, x + x_panel, LINE_BYTES);
      MULTIPLY(1, 4, 7);
    }
    _tile_loadd(5, w + steps * TILE_FLOATS, LINE_BYTES);
    MULTIPLY(2, 5, 6);
    if (two_panels) {
      MULTIPLY(3, 5, 7);
    }
    for (int64_t i = 0; i < prefetches; i++) prefetch_next(ahead);
  }
  _tile_stored(0, sums.data, pitch);
  if (two_panels) _tile_stored(1, sums.data + sums.next_x, pitch);
  _tile_stored(2, lower, pitch);
  if (two_panels) _tile_stored(3, lower + sums.next_x, pitch);
#undef MULTIPLY
}

// Weights that are used more than once are copied, because rows a page apart would evict each other.
FFN_INLINE void multiply_copies(bool weights_left, const ffn_cpu_block *block, int64_t tokens, float *totals) {
  const int64_t x_panel = ffn_ceil_div(block->k, STEP) * TILE_FLOATS;
  const int64_t prefetches = ffn_ceil_div(HEIGHT + 2, ffn_ceil_div(tokens, HEIGHT));  // spread over a piece's steps
  float *copied = (float *)block->scratch + (weights_left ? ffn_round_up(block->rows, HEIGHT) * tokens : 0);
  const int64_t row_step = weights_left ? tokens : 1, token_step = weights_left ? 1 : block->sums_stride;

  for (walk w = walk_begin(block, HEIGHT, weights_left ? CHUNK : CHUNK / 2, X_SPAN_BYTES / (2 * tokens)), next;
       w.column < block->k; w = next) {
    const ffn_operand piece = operand_at(FFN_BFLOAT16, block->weight, w.row, w.column);
    const int64_t steps = ffn_ceil_div(w.depth, STEP);
    if (!weights_left && w.rows % HEIGHT == 0 && w.depth % STEP == 0)
      interleave_columns(piece, w.rows, w.depth, copied, steps);
    else
      copy_tiles(piece, w.rows, ffn_round_up(w.rows, HEIGHT), w.depth, !weights_left, copied, steps);
    compiler_barrier();

    next = walk_next(block, w);
    prefetcher ahead = prefetcher_for(block, next);
    const float *weights = copied;
    for (int64_t row = w.row; row < w.row + w.rows; row += HEIGHT, weights += 2 * steps * TILE_FLOATS)
      for (int64_t token = 0; token < tokens; token += HEIGHT) {
        const float *x = (const float *)block->packed_x + token / SIDE * x_panel + w.column / STEP * TILE_FLOATS;
        const tile_sums sums = {totals + row * row_step + token * token_step, weights_left ? row_step : token_step,
                                SIDE * row_step, SIDE * token_step, w.column == 0};
        if (token + SIDE < tokens)
          multiply_tiles(weights_left, true, weights, x, x_panel, steps, sums, &ahead, prefetches);
        else
          multiply_tiles(weights_left, false, weights, x, x_panel, steps, sums, &ahead, prefetches);
      }
    compiler_barrier();
  }
}

// Prefetches one tile of dense rows and moves on to the next. What lies beyond the block is another thread's.
FFN_INLINE void prefetch_tile(const ffn_cpu_block *block, int64_t *row, int64_t *column) {
  if (*row == block->rows) return;
  for (int line = 0; line < SIDE; line++)
    prefetch_to_l2(operand_at(FFN_BFLOAT16, block->weight, *row + line, *column).data);
  *column += STEP;
  if (*column == block->k) *column = 0, *row += SIDE;
}

// With few tokens, each tile of weights is used at once, from where it lies. Its 16 rows are read from end to end, a
// little behind their prefetches, which is what memory serves fastest.
static void multiply_in_place(const ffn_cpu_block *block, int64_t tokens, float *totals) {
  const int64_t length = 2 * block->k, pitch = 2 * block->weight.row_stride, x_panel = block->k / STEP * TILE_FLOATS;
  const int64_t sums_pitch = tokens * (int64_t)sizeof(float);
  int64_t ahead_row = 0, ahead_column = 0;
  for (int i = 0; i < AHEAD_TILES; i++) prefetch_tile(block, &ahead_row, &ahead_column);

  for (int64_t row = 0; row < block->rows; row += SIDE, totals += SIDE * tokens) {
    const char *weights = (const char *)block->weight.data + row * pitch;
    const float *x = block->packed_x;
    zero_sums();
    for (int64_t at = 0; at < length; at += LINE_BYTES, x += TILE_FLOATS) {
      prefetch_tile(block, &ahead_row, &ahead_column);
      _tile_stream_loadd(4, weights + at, pitch);
#define MULTIPLY(panel, tile)                           \
  if ((panel)*SIDE < tokens) {                          \
    _tile_loadd(tile, x + (panel)*x_panel, LINE_BYTES); \
    _tile_dpbf16ps(panel, 4, tile);                     \
  }
      MULTIPLY(0, 6)
      MULTIPLY(1, 7)
      MULTIPLY(2, 5)
      MULTIPLY(3, 7)
#undef MULTIPLY
    }
    _tile_stored(0, totals, sums_pitch);
    if (tokens > SIDE) _tile_stored(1, totals + SIDE, sums_pitch);
    if (tokens > 2 * SIDE) _tile_stored(2, totals + 2 * SIDE, sums_pitch);
    if (tokens > 3 * SIDE) _tile_stored(3, totals + 3 * SIDE, sums_pitch);
  }
}

FFN_INLINE void multiply(bool weights_left, const ffn_cpu_block *block) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t line_bytes[16];
    uint8_t lines[16];
  } whole_tiles = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  const int64_t tokens = ffn_round_up(block->tokens, SIDE);
  const bool in_tiles = block->weight.column_stride == 1 && block->rows % SIDE == 0 && block->k % STEP == 0;
  float *totals = weights_left ? block->scratch : block->sums;
  _tile_loadconfig(&whole_tiles);
  compiler_barrier();
  if (weights_left && in_tiles && tokens <= FEW_TOKENS)
    multiply_in_place(block, tokens, totals);
  else
    multiply_copies(weights_left, block, tokens, totals);
  compiler_barrier();
  _tile_release();
  if (weights_left) deliver_transposed(block, block->tokens, totals, tokens);
}

static void multiply_rows(const ffn_cpu_block *block) { multiply(true, block); }
static void multiply_columns(const ffn_cpu_block *block) { multiply(false, block); }

const ffn_cpu_kernel ffn_cpu_rows_amx = {
    .row_multiple = HEIGHT, .token_multiple = SIDE, .pack = pack_for_rows, .multiply = multiply_rows};
const ffn_cpu_kernel ffn_cpu_columns_amx = {
    .row_multiple = HEIGHT, .token_multiple = SIDE, .pack = pack_for_columns, .multiply = multiply_columns};
