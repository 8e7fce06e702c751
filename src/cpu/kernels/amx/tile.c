// bfloat16 on AMX, for any number of tokens and any strides. Bound by reading the weights, and with many tokens by
// loading tiles from the second-level cache.
//
// A tile is 16 lines of 16 pairs. Weights are the left operand, [row][pair], which is how dense rows lie already. Only
// x has to be rearranged: it is packed as [16 tokens][32 inputs][pair][token]. Sums gather as [row][token] and are
// transposed at the end.
//
// Each sum adds its products in order of k. The instruction treats subnormal numbers as zero.
#include "cpu/kernels/walk.h"

enum {
  SIDE = 16,
  STEP = 2 * SIDE,  // inputs in a tile
  LINE_BYTES = 64,
  TILE_FLOATS = SIDE * SIDE,
  HEIGHT = 2 * SIDE,
  CHUNK = 256,
  X_SPAN_BYTES = 256 << 10,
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

static void pack(ffn_dtype dtype, ffn_operand x, int64_t tokens, int64_t k, int64_t begin, int64_t end, void *packed) {
  copy_tiles(operand_at(dtype, x, 0, begin), tokens, tokens, end - begin, true,
             (float *)packed + begin / STEP * TILE_FLOATS, ffn_ceil_div(k, STEP));
}

// Two tiles' worth of rows, wherever they lie. Distances are in bytes.
typedef struct {
  const char *data;
  int64_t line, next_step, next_tile;
} tile_source;

// Tiles 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 x.
FFN_INLINE void multiply_tiles(bool two_panels, tile_source w, const float *x, int64_t x_panel, int64_t steps,
                               float *totals, int64_t tokens, prefetcher *ahead, int64_t prefetches) {
  const int64_t pitch = tokens * (int64_t)sizeof(float);
  float *lower = totals + SIDE * tokens;
  _tile_loadd(0, totals, pitch);
  _tile_loadd(2, lower, pitch);
  if (two_panels) _tile_loadd(1, totals + SIDE, pitch);
  if (two_panels) _tile_loadd(3, lower + SIDE, pitch);
  for (int64_t step = 0; step < steps; step++, w.data += w.next_step, x += TILE_FLOATS) {
    _tile_loadd(4, w.data, w.line);
    _tile_loadd(6, x, LINE_BYTES);
    _tile_dpbf16ps(0, 4, 6);
    if (two_panels) _tile_loadd(7, x + x_panel, LINE_BYTES);
    if (two_panels) _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, w.data + w.next_tile, w.line);
    _tile_dpbf16ps(2, 5, 6);
    if (two_panels) _tile_dpbf16ps(3, 5, 7);
    for (int64_t i = 0; i < prefetches; i++) prefetch_next(ahead);
  }
  _tile_stored(0, totals, pitch);
  _tile_stored(2, lower, pitch);
  if (two_panels) _tile_stored(1, totals + SIDE, pitch);
  if (two_panels) _tile_stored(3, lower + SIDE, pitch);
}

static void multiply(const ffn_cpu_block *block) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t line_bytes[16];
    uint8_t lines[16];
  } whole_tiles = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  const int64_t tokens = ffn_round_up(block->tokens, SIDE), padded_rows = ffn_round_up(block->rows, HEIGHT);
  const int64_t x_panel = ffn_ceil_div(block->k, STEP) * TILE_FLOATS;
  const int64_t prefetches = ffn_ceil_div(HEIGHT + 2, ffn_ceil_div(tokens, HEIGHT));  // spread over a piece's steps
  float *totals = block->scratch, *copied = totals + padded_rows * tokens;
  memset(totals, 0, (size_t)(padded_rows * tokens) * sizeof(float));
  _tile_loadconfig(&whole_tiles);

  for (walk w = walk_begin(block, HEIGHT, CHUNK, X_SPAN_BYTES / (2 * tokens)), next; w.column < block->k; w = next) {
    const ffn_operand piece = operand_at(FFN_BFLOAT16, block->weight, w.row, w.column);
    const int64_t steps = ffn_ceil_div(w.depth, STEP), tile_bytes = TILE_FLOATS * sizeof(float);
    // Weights that are used once load from where they lie. Reused there, rows a page apart would evict each other.
    const bool in_place = tokens <= HEIGHT && piece.column_stride == 1 && w.rows == HEIGHT && w.depth % STEP == 0;
    tile_source weights = in_place
                              ? (tile_source){piece.data, 2 * piece.row_stride, LINE_BYTES, 2 * piece.row_stride * SIDE}
                              : (tile_source){(const char *)copied, LINE_BYTES, tile_bytes, steps * tile_bytes};
    if (!in_place) copy_tiles(piece, w.rows, ffn_round_up(w.rows, HEIGHT), w.depth, false, copied, steps);
    compiler_barrier();

    next = walk_next(block, w);
    prefetcher ahead = prefetcher_for(block, next);
    for (int64_t row = 0; row < w.rows; row += HEIGHT, weights.data += 2 * weights.next_tile)
      for (int64_t token = 0; token < tokens; token += HEIGHT) {
        const float *x = (const float *)block->packed_x + token / SIDE * x_panel + w.column / STEP * TILE_FLOATS;

        float *sums = totals + (w.row + row) * tokens + token;
        if (token + SIDE < tokens)
          multiply_tiles(true, weights, x, x_panel, steps, sums, tokens, &ahead, prefetches);
        else
          multiply_tiles(false, weights, x, x_panel, steps, sums, tokens, &ahead, prefetches);
      }
    compiler_barrier();
  }
  _tile_release();
  deliver_transposed(block, totals, tokens);
}

const ffn_cpu_kernel ffn_cpu_tile_amx = {.row_multiple = HEIGHT, .pack = pack, .multiply = multiply};
