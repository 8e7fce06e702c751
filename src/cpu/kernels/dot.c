// Few tokens against weights whose rows are dense. Bound by reading the weights, and from about 6 tokens by FMAs.
//
// Weights go straight from memory into registers, a STEP of each row at a time. x is packed as floats,
// [step][token][STEP], in the order in which vec_load_half delivers the weights. A block's rows are cut into `height`
// streams that advance together, because several long sequential streams read memory faster than one.
//
// Each sum is kept as a vector: lanes add their products in order of k, and are added together at the end. With
// fewer than 8 lanes each would add too many, so that is done for one run of k after another.
//
// With the bfloat16 dot product nothing is widened, and each lane takes a pair of neighbours.
#include "cpu/kernels.h"
#include "cpu/kernels/operand.h"

enum {
  STEP = 2 * LANES * PER_WORD,
  STEP_WORDS = 2 * LANES,
  // Register tiles, in rows and tokens.
  TALL_ROWS = REGISTERS == 16 ? 6 : 8,
  TALL_TOKENS = 2,
  LOW_ROWS = TAKES_PAIRS ? 3 : 2,  // for one token; the dot product takes longer to give its sum
  WIDE_ROWS = REGISTERS == 16 ? 3 : 4,
  WIDE_TOKENS = REGISTERS == 16 ? 4 : 6,
  X_CHUNK_BYTES = LANES == 16 ? 24 << 10 : 16 << 10,  // half of the first-level cache
  MASKS_TAIL = LANES == 16,
  BAND = 4,
  AHEAD_BYTES = 512,
  AHEAD_BYTES_TO_L1 = 2048,
  SHORT_ROW_BYTES = 4096,  // up to which a row with a gap behind it prefetches the next instead
  CACHED_BYTES = 2 << 20,
};

#if TAKES_PAIRS
#define WITH_WEIGHTS(function, dtype, ...) ((void)(dtype), function(FFN_BFLOAT16, __VA_ARGS__))

// Half of a step, of which only `count` elements exist.
FFN_INLINE vec load_half(ffn_dtype dtype, const void *p, int half, int64_t count) {
  return vec_gather_pairs(ffn_element(p, dtype, half * STEP / 2), 1, ffn_max(count - half * STEP / 2, 0));
}
#else
#define WITH_WEIGHTS WITH_DTYPE

FFN_INLINE vec load_half(ffn_dtype dtype, const void *p, int half, int64_t count) {
  if (count >= STEP) return vec_load_half(dtype, p, half);
  if (dtype != FFN_BFLOAT16 || !SPLITS_BFLOAT16_BY_PARITY)
    return vec_gather(dtype, ffn_element(p, dtype, half * (int64_t)LANES), 1, count - half * (int64_t)LANES);
  return vec_unzip(vec_gather(dtype, p, 1, count), vec_gather(dtype, ffn_element(p, dtype, LANES), 1, count - LANES),
                   half);
}
#endif

FFN_INLINE void pack_as(ffn_dtype dtype, ffn_operand x, int64_t tokens, int64_t begin, int64_t end, float *packed) {
  for (int64_t column = begin; column < end; column += STEP)
    for (int64_t token = 0; token < tokens; token++) {
      const void *source = operand_at(dtype, x, token, column - begin).data;
      const int64_t count = ffn_min(STEP, end - column);
      float dense[STEP_WORDS];
      if (x.column_stride != 1) {
        gather_elements(dtype, dense, source, x.column_stride, count);
        source = dense;
      }
      float *target = packed + column / PER_WORD * tokens + token * STEP_WORDS;
      vec_store_floats(target, load_half(dtype, source, 0, count));
      vec_store_floats(target + LANES, load_half(dtype, source, 1, count));
    }
}

// For an x of another type than the weights, whose halves may be split in another way.
static void pack_mixed(bool by_parity, const ffn_cpu_piece *p) {
  for (int64_t token = 0; token < p->tokens; token++) {
    float natural[FFN_CPU_PACKING_STEP + LANES];
    const int64_t columns = p->end - p->begin;
    widen(p->x_dtype, operand_at(p->x_dtype, p->x, token, 0), 1, columns, natural, 0);
    vec_store_floats(natural + ffn_round_up(columns, LANES), vec_zero());
    for (int64_t column = 0; column < columns; column += STEP) {
      const vec low = vec_load_floats(natural + column), high = vec_load_floats(natural + column + LANES);
      float *target = p->packed + (p->begin + column) * p->tokens + token * STEP;
      vec_store_floats(target, by_parity ? vec_unzip(low, high, false) : low);
      vec_store_floats(target + LANES, by_parity ? vec_unzip(low, high, true) : high);
    }
  }
}

static void pack(const ffn_cpu_piece *p) {
  const ffn_dtype weight_dtype = ffn_native_dtype(p->weight->format);
  if (weight_dtype == p->x_dtype || TAKES_PAIRS)
    WITH_WEIGHTS(pack_as, p->x_dtype, p->x, p->tokens, p->begin, p->end, p->packed);
  else
    pack_mixed(weight_dtype == FFN_BFLOAT16 && SPLITS_BFLOAT16_BY_PARITY, p);
}

// One row of each stream against all tokens, over part of k.
typedef struct {
  const char *rows[TALL_ROWS];
  int64_t ahead;  // from these weights to those to prefetch, in bytes
  bool streams_to_l1;
  const float *x;
  int64_t tokens, steps, rest;  // the last is the columns beyond whole steps
  int height;
  vec *sums;  // [token][height]
} strip;

// A lone token may be unpacked where it lies as the weights do, and then ends with them.
FFN_INLINE vec load_x(ffn_dtype dtype, const float *x, int half, int64_t count) {
  if (TAKES_PAIRS || dtype == FFN_FLOAT32) return load_half(dtype, x, half, count);
  return vec_load_floats(x + half * (int64_t)LANES);
}

FFN_INLINE void multiply_step(ffn_dtype dtype, int height, int width, const char *const *rows, int64_t offset,
                              int64_t count, const float *x, vec sums[][TALL_ROWS]) {
  // The shorter side of the tile waits in registers while the longer side passes through one.
  UNROLL
  for (int half = 0; half < 2; half++) {
    vec held[WIDE_TOKENS];
    if (width <= height) {
      UNROLL
      for (int t = 0; t < width; t++) held[t] = load_x(dtype, x + t * STEP_WORDS, half, count);
      UNROLL
      for (int r = 0; r < height; r++) {
        const vec weights = load_half(dtype, rows[r] + offset, half, count);
        UNROLL
        for (int t = 0; t < width; t++) vec_accumulate(&sums[t][r], weights, held[t]);
      }
    } else {
      UNROLL
      for (int r = 0; r < height; r++) held[r] = load_half(dtype, rows[r] + offset, half, count);
      UNROLL
      for (int t = 0; t < width; t++) {
        const vec inputs = load_x(dtype, x + t * STEP_WORDS, half, count);
        UNROLL
        for (int r = 0; r < height; r++) vec_accumulate(&sums[t][r], held[r], inputs);
      }
    }
  }
}

// Prefetches start `ahead` bytes on and advance by `pace` bytes a step.
FFN_INLINE void multiply_tile(ffn_dtype dtype, int height, int width, const strip *s, int64_t token, int64_t ahead,
                              int64_t pace) {
  const int64_t step_bytes = STEP * ffn_dtype_bytes(dtype), x_step = s->tokens * STEP_WORDS;
  const float *x = s->x + token * STEP_WORDS;
  vec *parked = s->sums + token * height, sums[WIDE_TOKENS][TALL_ROWS];
  const char *rows[TALL_ROWS];
  UNROLL
  for (int r = 0; r < height; r++) rows[r] = s->rows[r];
  UNROLL
  for (int i = 0; i < width * height; i++) sums[i / height][i % height] = parked[i];
  const int64_t end = s->steps * step_bytes, round_bytes = LANES == 1 ? step_bytes : ffn_max(step_bytes, CACHE_LINE);
  const int64_t round_steps = round_bytes / step_bytes;
  int64_t offset = 0;
  for (; offset + round_bytes <= end; offset += round_bytes, ahead += pace * round_steps) {
    UNROLL
    for (int r = 0; r < height; r++) {
      UNROLL
      for (int64_t line = 0; line < round_bytes; line += CACHE_LINE)
        prefetch_stream(s->streams_to_l1, rows[r] + ahead + line);
    }
    UNROLL
    for (int64_t i = 0; i < round_steps; i++, x += x_step)
      multiply_step(dtype, height, width, rows, offset + i * step_bytes, STEP, x, sums);
  }
  for (; offset < end; offset += step_bytes, x += x_step)
    multiply_step(dtype, height, width, rows, offset, STEP, x, sums);
  if (MASKS_TAIL && s->rest) multiply_step(dtype, height, width, rows, offset, s->rest % STEP, x, sums);
  UNROLL
  for (int i = 0; i < width * height; i++) parked[i] = sums[i / height][i % height];
}

FFN_INLINE void multiply_strip_as(ffn_dtype dtype, const strip *s) {
  const int64_t step_bytes = STEP * ffn_dtype_bytes(dtype);
  if (LANES == 16 && s->height == LOW_ROWS)
    multiply_tile(dtype, LOW_ROWS, 1, s, 0, s->ahead, step_bytes);
  else if (s->tokens == 1)
    multiply_tile(dtype, TALL_ROWS, 1, s, 0, s->ahead, step_bytes);
  else if (s->height == TALL_ROWS)
    multiply_tile(dtype, TALL_ROWS, 2, s, 0, s->ahead, step_bytes);
  if (s->height != WIDE_ROWS) return;

  // The tiles share the prefetching, so that memory is read at an even rate.
  const int tiles = ((int)s->tokens + WIDE_TOKENS - 1) / WIDE_TOKENS, pace = ((int)step_bytes + tiles - 1) / tiles;
  for (int tile = 0, token = 0; tile < tiles; tile++) {
    const int width = ((int)s->tokens - token) / (tiles - tile);
    const int64_t ahead = s->ahead + tile * s->steps * pace;
    UNROLL
    for (int known = 2; known <= WIDE_TOKENS; known++)
      if (width == known) multiply_tile(dtype, WIDE_ROWS, known, s, token, ahead, pace);
    token += width;
  }
}

static void multiply_strip(ffn_dtype dtype, const strip *s) { WITH_WEIGHTS(multiply_strip_as, dtype, s); }

// Without masks, the last, partial step reads zero-padded copies of the rows.
static void multiply_tail(ffn_dtype dtype, strip s, int64_t columns) {
  float padded[TALL_ROWS][STEP_WORDS] = {0};
  for (int r = 0; r < s.height; r++) {
    memcpy(padded[r], s.rows[r], (size_t)(columns * ffn_dtype_bytes(dtype)));
    s.rows[r] = (const char *)padded[r];
  }
  s.steps = 1;
  s.ahead = 0;
  multiply_strip(dtype, &s);
}

// How a block is visited. Rows [first, first + count) of each stream are a band.
typedef struct {
  ffn_dtype dtype;  // of the weights
  int height;
  int64_t stream_rows, chunk, band, first, count;
  bool chunked;
} tour;

// From a chunk's weights to those that are wanted next, in bytes.
static int64_t prefetch_distance(const ffn_cpu_block *block, const tour *r, int64_t column) {
  const int64_t bytes = ffn_dtype_bytes(r->dtype);
  const int64_t row_stride = block->weight->row_stride;
  if (!r->chunked && row_stride > block->k && block->k * bytes <= SHORT_ROW_BYTES) return row_stride * bytes;
  if (!r->chunked && LANES == 16 && block->streams_to_l1) return AHEAD_BYTES_TO_L1;
  if (!r->chunked) return LANES == 8 && block->tokens <= TALL_TOKENS ? AHEAD_BYTES / 2 : AHEAD_BYTES;
  return (column + r->chunk < block->k ? r->chunk : r->band * row_stride - column) * bytes;
}

static void multiply_chunk(const ffn_cpu_block *block, const tour *r, int64_t column, int64_t columns) {
  const int64_t tokens = block->tokens, whole = columns / STEP * STEP;
  const float *x = block->packed_x ? block->packed_x : block->x.data;
  strip s = {.ahead = prefetch_distance(block, r, column),
             .streams_to_l1 = block->streams_to_l1,
             .x = x + column / PER_WORD * tokens,
             .tokens = tokens,
             .steps = whole / STEP,
             .rest = columns - whole,
             .height = r->height};
  for (int64_t i = 0; i < r->count; i++) {
    s.sums = (vec *)block->scratch + i * tokens * r->height;
    for (int stream = 0; stream < r->height; stream++) {  // one that has run out repeats the last row
      const int64_t row = ffn_min(stream * r->stream_rows + r->first + i, block->rows - 1);
      s.rows[stream] = native_weights(r->dtype, block, row, column).data;
    }
    multiply_strip(r->dtype, &s);
    if (MASKS_TAIL || whole == columns) continue;
    strip tail = s;
    tail.x += whole * tokens;
    for (int stream = 0; stream < r->height; stream++) tail.rows[stream] += whole * ffn_dtype_bytes(r->dtype);
    multiply_tail(r->dtype, tail, columns - whole);
  }
}

// Sums a band over columns [begin, end), and adds that to its sums over the earlier ones.
static void multiply_run(const ffn_cpu_block *block, const tour *r, int64_t begin, int64_t end) {
  vec *parked = block->scratch;
  for (int64_t i = 0; i < r->count * block->tokens * r->height; i++) parked[i] = vec_zero();
  for (int64_t column = begin; column < end; column += r->chunk)
    multiply_chunk(block, r, column, ffn_min(r->chunk, end - column));

  for (int64_t i = 0; i < r->count; i++)
    for (int64_t stream = 0, row = r->first + i; stream < r->height && row < block->rows;
         stream++, row += r->stream_rows)
      for (int64_t t = 0; t < block->tokens; t++) {
        float *total = &block->sums[t * block->sums_stride + row];
        const float sum = vec_sum(parked[(i * block->tokens + t) * r->height + stream]);
        *total = begin ? *total + sum : sum;
      }
}

static int height_for(const ffn_cpu_block *block) {
  if (block->tokens > 1) return block->tokens > TALL_TOKENS || block->rows <= WIDE_ROWS ? WIDE_ROWS : TALL_ROWS;
  if (LANES != 16) return TALL_ROWS;
  if (block->rows <= 2 * LOW_ROWS) return LOW_ROWS;
  if (!block->streams_to_l1) return TALL_ROWS;
  // The chips that prefer the first level also read memory fastest in few streams.
  const int64_t row_bytes = block->k * ffn_dtype_bytes(native_dtype(block));
  const bool is_large = row_bytes >= AHEAD_BYTES_TO_L1 && block->n * row_bytes >= CACHED_BYTES;
  return is_large ? LOW_ROWS : TALL_ROWS;
}

static void multiply(const ffn_cpu_block *block) {
  const int64_t tokens = block->tokens, k = block->k, run = LANES < 8 ? LANES * ffn_products_in_a_run(k) : k;
  // With more than one tile of tokens, a chunk of x stays in the first-level cache while a band of rows from each
  // stream passes by.
  const int64_t chunks = tokens <= WIDE_TOKENS ? 1 : ffn_ceil_div(k * tokens * 4 / PER_WORD, X_CHUNK_BYTES);
  tour r = {.dtype = native_dtype(block),
            .height = height_for(block),
            .chunk = ffn_round_up(ffn_ceil_div(k, chunks), 2 * STEP),
            .band = chunks > 1 ? BAND : 1,
            .chunked = chunks > 1};
  r.stream_rows = ffn_ceil_div(block->rows, r.height);
  for (r.first = 0; r.first < r.stream_rows; r.first += r.band) {
    r.count = ffn_min(r.band, r.stream_rows - r.first);
    for (int64_t column = 0; column < k; column += run) multiply_run(block, &r, column, ffn_min(column + run, k));
  }
}

const ffn_cpu_kernel SIMD(ffn_cpu_dot) = {.row_multiple = LANES == 16 ? TALL_ROWS : 24,
                                          .token_multiple = 1,
                                          .takes_lone_words = MASKS_TAIL,
                                          .pack = pack,
                                          .multiply = multiply};
