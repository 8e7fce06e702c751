// bfloat16 on AMX, for any number of tokens and any strides. Bound by reading the weights, and with many tokens by
// loading tiles from the second-level cache.
//
// The instruction's left operand is [line][pair], which is how dense rows lie already, and its right operand is
// [pair][line]. Weights take the side that spares them a transposition: the left if they are dense along k, where a
// tile of sums gathers as [row][token], and else the right. x is packed for the other.
//
// It uses four of the eight tiles. The cores of a busy Xeon switch between two states, and in the slower one a loop
// within the first-level cache takes 2.1 to 2.5 times as long on eight tiles as on four. In the faster, it takes the
// same.
//
// Quantised weights are decoded to bfloat16 tiles, a piece at a time. Their scales change too often for the integer
// instruction, whose sums would have to leave their tile each time.
//
// Each sum adds its products in order of k. The instruction treats subnormal numbers as zero.
#include "cpu/kernels/amx/decode.h"
#include "cpu/kernels/walk.h"

enum {
  ROWS_CHUNK = 512,     // 16 rows of this depth stay in the first-level cache, and x streams by
  COLUMNS_CHUNK = 128,  // 32 tokens of this depth stay there, and the weights stream by
  AMX_X_SPAN_BYTES = 512 << 10,
};

// The tile intrinsics do not tell the compiler which memory they use.
FFN_INLINE void compiler_barrier(void) { __asm__ volatile("" ::: "memory"); }

static void pack(const ffn_cpu_piece *p, bool pairs_first) {
  copy_tiles(p->x, p->tokens, p->end - p->begin, pairs_first, p->packed + p->begin / STEP * TILE_FLOATS,
             ffn_ceil_div(p->k, STEP));
}

static void pack_for_rows(const ffn_cpu_piece *piece) { pack(piece, true); }
static void pack_for_columns(const ffn_cpu_piece *piece) { pack(piece, false); }

static void pack_for_decoded(const ffn_cpu_piece *p) {
  if (p->x_dtype == FFN_BFLOAT16)
    pack(p, true);
  else
    round_tiles(p->x_dtype, p->x, p->tokens, p->end - p->begin, p->packed + p->begin / STEP * TILE_FLOATS,
                ffn_ceil_div(p->k, STEP));
}

// Prefetches a piece of 16 dense rows, one line of each in turn: memory serves several streams faster than one.
typedef struct {
  const char *corner;
  int64_t pitch;
  uint32_t done, lines;
} row_prefetcher;

FFN_INLINE row_prefetcher row_prefetcher_for(const ffn_cpu_block *block, walk w) {
  if (w.column >= block->k || w.rows < SIDE || block->weight->column_stride != 1 || !native_dtype(block))
    return (row_prefetcher){0};
  return (row_prefetcher){.corner = native_weights(FFN_BFLOAT16, block, w.row, w.column).data,
                          .pitch = 2 * block->weight->row_stride,
                          .lines = (uint32_t)ffn_ceil_div(w.depth, STEP) * SIDE};
}

FFN_INLINE void prefetch_lines(row_prefetcher *p, int64_t count) {
  for (; count > 0 && p->done < p->lines; count--, p->done++)
    prefetch_to_l2(p->corner + p->done % SIDE * p->pitch + (int64_t)(p->done / SIDE) * LINE_BYTES);
}

// 16 rows of weights by one or two panels of 16 tokens, over one chunk of k.
typedef struct {
  const char *weights;  // where they lie, or NULL to read their copy
  int64_t pitch;
  float *copy;  // if there are `weights` too, it is written
  const float *x;
  int64_t x_panel, steps, prefetches;  // the last is for each step
  float *sums;
  int64_t sums_stride;
  bool fresh;  // nothing has been added yet
} patch;

// Tiles 0 and 1 hold sums, 2 weights and 3 x. Using all eight would save loads, but the cores of a busy Xeon spend
// most of their time in a state where such a loop takes twice as long as this one.
FFN_INLINE void multiply_patch(bool weights_left, bool two_panels, patch p, row_prefetcher *ahead) {
#define MULTIPLY(panel)                                              \
  if (weights_left) {                                                \
    _tile_stream_loadd(3, p.x + (panel)*p.x_panel + at, LINE_BYTES); \
    _tile_dpbf16ps(panel, 2, 3);                                     \
  } else {                                                           \
    _tile_loadd(3, p.x + (panel)*p.x_panel + at, LINE_BYTES);        \
    _tile_dpbf16ps(panel, 3, 2);                                     \
  }
  const int64_t sums_pitch = p.sums_stride * (int64_t)sizeof(float);
  if (p.fresh) {
    _tile_zero(0);
    if (two_panels) _tile_zero(1);
  } else {
    _tile_stream_loadd(0, p.sums, sums_pitch);
    if (two_panels) _tile_stream_loadd(1, p.sums + SIDE * p.sums_stride, sums_pitch);
  }
  for (int64_t step = 0, at = 0; step < p.steps; step++, at += TILE_FLOATS) {
    if (weights_left) prefetch_lines(ahead, p.prefetches);
    if (p.weights)
      _tile_stream_loadd(2, p.weights + step * LINE_BYTES, p.pitch);
    else
      _tile_loadd(2, p.copy + at, LINE_BYTES);
    MULTIPLY(0)
    if (two_panels) {
      MULTIPLY(1)
    }
    if (p.weights && p.copy) _tile_stored(2, p.copy + at, LINE_BYTES);
  }
  _tile_stored(0, p.sums, sums_pitch);
  if (two_panels) _tile_stored(1, p.sums + SIDE * p.sums_stride, sums_pitch);
#undef MULTIPLY
}

// Dense rows are read in place by the first tokens, which leave a copy for the rest: rows a page apart would evict
// each other. Any other piece has been copied already.
FFN_INLINE void multiply_piece(bool weights_left, const ffn_cpu_block *block, walk w, bool in_place,
                               row_prefetcher ahead) {
  const int64_t steps = ffn_ceil_div(w.depth, STEP), x_panel = ffn_ceil_div(block->k, STEP) * TILE_FLOATS;
  const int64_t passes = ffn_ceil_div(block->tokens, 2 * (int64_t)SIDE);
  const char *weights = in_place ? native_weights(FFN_BFLOAT16, block, w.row, w.column).data : NULL;
  patch p = {.pitch = 2 * block->weight->row_stride,
             .x_panel = x_panel,
             .steps = steps,
             .prefetches = ffn_ceil_div(SIDE, passes),
             .sums_stride = block->sums_stride,
             .fresh = w.column == 0};
  for (int64_t token = 0; token < block->tokens; token += 2 * (int64_t)SIDE)
    for (int64_t row = 0; row < w.rows; row += SIDE) {
      p.weights = in_place && token == 0 ? weights + row * p.pitch : NULL;
      p.copy = in_place && passes == 1 ? NULL : (float *)block->scratch + row / SIDE * steps * TILE_FLOATS;
      p.x = (const float *)block->packed_x + token / SIDE * x_panel + w.column / STEP * TILE_FLOATS;
      p.sums = block->sums + token * block->sums_stride + w.row + row;
      if (token + SIDE < block->tokens)
        multiply_patch(weights_left, true, p, &ahead);
      else
        multiply_patch(weights_left, false, p, &ahead);
    }
}

// Turns each of a piece's tiles of sums from [row][token] to [token][row], while they are still in the cache.
static void transpose_sums(const ffn_cpu_block *block, walk w) {
  for (int64_t token = 0; token < block->tokens; token += SIDE)
    for (int64_t row = w.row; row < w.row + w.rows; row += SIDE) {
      float *tile = block->sums + token * block->sums_stride + row;
      vec lines[SIDE];
      UNROLL
      for (int64_t i = 0; i < SIDE; i++) lines[i] = vec_load_floats(tile + i * block->sums_stride);
      vec_transpose(lines);
      UNROLL
      for (int64_t i = 0; i < SIDE; i++) vec_store_floats(tile + i * block->sums_stride, lines[i]);
    }
}

// Says whether a piece can be read where it lies, and else makes tiles of it in the scratch.
FFN_INLINE bool prepare_piece(bool weights_left, const ffn_cpu_block *block, walk w) {
  if (weights_left && !native_dtype(block)) {
    decode_tiles(block, area_of(w), block->scratch);
    return false;
  }
  const ffn_operand piece = native_weights(FFN_BFLOAT16, block, w.row, w.column);
  const int64_t steps = ffn_ceil_div(w.depth, STEP);
  if (weights_left && piece.column_stride == 1 && w.rows % SIDE == 0 && w.depth % STEP == 0) return true;
  if (!weights_left && w.rows % HEIGHT == 0 && w.depth % STEP == 0)
    interleave_columns(piece, w.rows, w.depth, block->scratch, steps);
  else
    copy_tiles(piece, w.rows, w.depth, !weights_left, block->scratch, steps);
  return false;
}

FFN_INLINE void multiply(bool weights_left, const ffn_cpu_block *block) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t line_bytes[16];
    uint8_t lines[16];
  } four_tiles = {1, {0}, {64, 64, 64, 64}, {16, 16, 16, 16}};
  walk w = walk_begin(block, SIDE, weights_left ? ROWS_CHUNK : COLUMNS_CHUNK,
                      AMX_X_SPAN_BYTES / (2 * ffn_round_up(block->tokens, SIDE)));
  row_prefetcher first = row_prefetcher_for(block, w);
  prefetch_lines(&first, first.lines);
  _tile_loadconfig(&four_tiles);

  for (walk next; w.column < block->k; w = next) {
    const bool in_place = prepare_piece(weights_left, block, w);
    next = walk_next(block, w);
    compiler_barrier();
    multiply_piece(weights_left, block, w, in_place, row_prefetcher_for(block, next));
    compiler_barrier();
    if (weights_left && w.column + w.depth == block->k) transpose_sums(block, w);
  }
  _tile_release();
}

static void multiply_rows(const ffn_cpu_block *block) { multiply(true, block); }
static void multiply_columns(const ffn_cpu_block *block) { multiply(false, block); }

const ffn_cpu_kernel ffn_cpu_rows_amx = {
    .row_multiple = HEIGHT, .token_multiple = SIDE, .pack = pack_for_rows, .multiply = multiply_rows};
const ffn_cpu_kernel ffn_cpu_columns_amx = {
    .row_multiple = HEIGHT, .token_multiple = SIDE, .pack = pack_for_columns, .multiply = multiply_columns};
const ffn_cpu_kernel ffn_cpu_decoded_amx = {
    .row_multiple = HEIGHT, .token_multiple = SIDE, .pack = pack_for_decoded, .multiply = multiply_rows};
