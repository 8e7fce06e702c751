// The Hadamard transform of a few whole runs. Bound by memory, or with a large M by FMAs.
//
// The runs are widened into scratch, where S is applied three bits at a time and then M. The first bits are done on the
// way in, and the passes after that prefetch the next segment.
//
// The order of the sums depends only on the length and the type.
#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

enum {
  LANE_BITS = LANES == 16  ? 4
              : LANES == 8 ? 3
              : LANES == 4 ? 2
                           : 0,
  RADIX_BITS = 3,
  RADIX = 1 << RADIX_BITS,
  HEIGHT = 4,  // rows of M at a time
  VECTORS = 2,
  WIDTH = VECTORS * LANES,                                 // columns that meet M at a time
  MOST_FOURS = (16 << 10) / (16 * WIDTH * sizeof(float)),  // of its rows in a round; see add_columns
};

FFN_INLINE void butterflies(vec *v, int bits) {
  UNROLL
  for (int bit = 0; bit < RADIX_BITS; bit++) {
    if (bit >= bits) break;
    UNROLL
    for (int i = 0; i < RADIX; i++) {
      if (i >> bit & 1) continue;
      const vec a = v[i], b = v[i + (1 << bit)];
      v[i] = a + b;
      v[i + (1 << bit)] = a - b;
    }
  }
}

FFN_INLINE void first_bits(vec *v, int bits, float *target) {
  UNROLL
  for (int bit = 0; bit < LANE_BITS; bit++) {
    if (bit >= bits) break;
    float signs[LANES];
    UNROLL
    for (int lane = 0; lane < LANES; lane++) signs[lane] = lane >> bit & 1 ? -1 : 1;
    UNROLL
    for (int i = 0; i < RADIX; i++) v[i] = vec_fma(v[i], vec_load_floats(signs), vec_swap(v[i], 1 << bit));
  }
  butterflies(v, bits - LANE_BITS);
  UNROLL
  for (int i = 0; i < RADIX; i++) vec_store_floats(target + i * LANES, v[i]);
}

// Where a run fills pairs of vectors, each pair may hold its elements in whichever order is cheapest to widen. That
// only renumbers bits which are all transformed.
FFN_INLINE bool in_halves(int bits) { return bits > LANE_BITS; }

FFN_INLINE void load(ffn_dtype dtype, ffn_cpu_segment s, int bits) {
  int64_t first = 0;
  for (; first + RADIX * LANES <= s.count; first += RADIX * LANES) {
    vec v[RADIX];
    UNROLL
    for (int i = 0; i < RADIX; i++)
      v[i] = in_halves(bits) ? vec_load_half(dtype, ffn_element(s.x, dtype, first + i / 2 * 2 * LANES), i % 2)
                             : vec_load(dtype, ffn_element(s.x, dtype, first + i * LANES));
    first_bits(v, bits, s.scratch + first);
  }
  vec tail[RADIX] = {0};
  for (int64_t i = 0, at = first; at < s.count; i++, at += LANES)
    tail[i] = in_halves(bits) ? vec_load_half(dtype, ffn_element(s.x, dtype, first + i / 2 * 2 * LANES), i % 2)
                              : vec_gather(dtype, ffn_element(s.x, dtype, at), 1, s.count - at);
  first_bits(tail, bits, s.scratch + first);
}

// Transforms `bits` bits from `low` on. Returns how far it has prefetched.
FFN_INLINE const char *pass(int bits, ffn_cpu_segment s, int low, const char *ahead, const char *limit) {
  const int64_t stride = INT64_C(1) << low;
  const int count = 1 << bits;
  for (int64_t group = 0; group < s.count; group += stride << bits)
    for (float *first = s.scratch + group; first < s.scratch + group + stride; first += LANES) {
      vec v[RADIX] = {0};
      UNROLL
      for (int i = 0; i < count; i++) v[i] = vec_load_floats(first + i * stride);
      butterflies(v, bits);
      UNROLL
      for (int i = 0; i < count; i++) vec_store_floats(first + i * stride, v[i]);
      for (int line = 0; line < ffn_ceil_div(LANES << bits, CACHE_LINE / 2) && ahead < limit;
           line++, ahead += CACHE_LINE)
        prefetch_to_l2(ahead);
    }
  return ahead;
}

// Replaces a vector's worth of the columns of a matrix of [order, size] with M times them. `strip` holds them
// meanwhile.
FFN_INLINE void multiply_columns(const ffn_cpu_factors *m, int32_t order, float *columns, int64_t size, vec *strip) {
  for (int64_t b = 0; b < order; b++) strip[b] = vec_load_floats(columns + b * size);
  for (int64_t a = 0; a < order; a += RADIX) {
    vec sums[RADIX] = {0};
    const float *rows[RADIX];
    UNROLL
    for (int r = 0; r < RADIX; r++) rows[r] = m->table + m->row[ffn_min(a + r, order - 1)];
    for (int64_t b = 0; b < order; b++) {
      UNROLL
      for (int r = 0; r < RADIX; r++) sums[r] = vec_fma(vec_splat(rows[r][m->column[b]]), strip[b], sums[r]);
    }
    UNROLL
    for (int r = 0; r < RADIX; r++)
      if (a + r < order) vec_store_floats(columns + (a + r) * size, sums[r]);
  }
}

// All 16 signed sums of four rows.
FFN_INLINE void sum_four_rows(const float *rows, int64_t size, vec *sums) {
  UNROLL
  for (int v = 0; v < VECTORS; v++) {
    vec x[4];
    UNROLL
    for (int i = 0; i < 4; i++) x[i] = vec_load_floats(rows + i * size + v * LANES);
    const vec low[] = {x[0] + x[1], x[1] - x[0], x[0] - x[1], -(x[0] + x[1])};
    const vec high[] = {x[2] + x[3], x[2] - x[3]};
    UNROLL
    for (int i = 0; i < 16; i++) {
      const vec part = high[(i >> 2 ^ i >> 3) & 1];
      sums[i * VECTORS + v] = i & 4 ? low[i % 4] - part : low[i % 4] + part;
    }
  }
}

// For HEIGHT rows of M, adds one of the sums of each four to any earlier totals.
FFN_INLINE void add_picks(const uint16_t *picks, int64_t fours, const vec *sums, const vec *earlier, float *rows,
                          int64_t stride) {
  vec totals[HEIGHT * VECTORS];
  UNROLL
  for (int i = 0; i < HEIGHT * VECTORS; i++) totals[i] = earlier ? earlier[i] : vec_zero();
  for (int64_t four = 0; four < fours; four++, picks += HEIGHT, sums += 16 * VECTORS) {
    UNROLL
    for (int row = 0; row < HEIGHT; row++) {
      const vec *picked = sums + (int64_t)picks[row] * VECTORS;
      UNROLL
      for (int v = 0; v < VECTORS; v++) totals[row * VECTORS + v] += picked[v];
    }
  }
  UNROLL
  for (int i = 0; i < HEIGHT * VECTORS; i++)
    vec_store_floats(rows + i / VECTORS * stride + i % VECTORS * LANES, totals[i]);
}

// multiply_columns for a built-in M, at a quarter of the cost: the signed sums of each four rows are made once, and
// each row of M adds up one from each four. A large M takes several rounds, so that those sums stay in the first cache.
FFN_INLINE void add_columns(const ffn_cpu_factors *m, int32_t order, float *columns, int64_t size, vec *sums) {
  const int64_t fours = order / 4, step = ffn_ceil_div(fours, ffn_ceil_div(fours, MOST_FOURS));
  vec *totals = sums + step * 16 * VECTORS;
  for (int64_t first = 0; first < fours; first += step) {
    const int64_t count = ffn_min(step, fours - first);
    for (int64_t i = 0; i < count; i++) sum_four_rows(columns + 4 * (first + i) * size, size, sums + i * 16 * VECTORS);
    const bool is_last = first + count == fours;
    float *rows = is_last ? columns : (float *)totals;
    const int64_t stride = is_last ? size : WIDTH;
    for (int64_t a = 0; a < order; a += HEIGHT)
      add_picks(m->picks + a * fours + first * HEIGHT, count, sums, first ? totals + a * VECTORS : NULL,
                rows + a * stride, stride);
  }
}

// WIDTH columns of a matrix of [order, size].
static __attribute__((noinline)) void multiply_some(const ffn_transform *job, const ffn_cpu_factors *m, float *columns,
                                                    int64_t size, vec *strip) {
  if (job->signs) add_columns(m, job->order, columns, size, strip);
  for (int v = 0; !job->signs && v < VECTORS; v++) multiply_columns(m, job->order, columns + v * LANES, size, strip);
}

// Copies runs of [order, size] to or from one matrix of [order, WIDTH], where they lie side by side.
FFN_INLINE void copy_runs(int size, bool back, int32_t order, float *runs, int64_t count, float *together) {
  for (int64_t run = 0; run < count; run++)
    for (int64_t row = 0; row < order; row++) {
      float *own = runs + (run * order + row) * size, *beside = together + row * WIDTH + run * size;
      memcpy(back ? own : beside, back ? beside : own, (size_t)size * sizeof(float));
    }
}

FFN_INLINE void transpose_square(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
  vec square[LANES];
  UNROLL
  for (int i = 0; i < LANES; i++) square[i] = vec_load_floats(from + i * from_stride);
  vec_transpose(square);
  UNROLL
  for (int i = 0; i < LANES; i++) vec_store_floats(to + i * to_stride, square[i]);
}

// The same for WIDTH runs of one column and at least LANES rows. The last square overlaps the one before.
static void transpose_runs(bool back, int32_t order, float *runs, float *together) {
  for (int64_t run = 0; run < WIDTH; run += LANES)
    for (int64_t first = 0; first < order; first += LANES) {
      const int64_t row = ffn_min(first, order - LANES);
      float *own = runs + run * order + row, *beside = together + row * WIDTH + run;
      if (back)
        transpose_square(beside, WIDTH, own, order);
      else
        transpose_square(own, order, beside, WIDTH);
    }
}

FFN_INLINE void move_runs(int size, bool back, int32_t order, float *runs, int64_t count, float *together) {
  if (size == 1 && count == WIDTH && order >= LANES)
    transpose_runs(back, order, runs, together);
  else
    copy_runs(size, back, order, runs, count, together);
}

// A run with few columns would leave most lanes idle, so it shares them with its neighbours.
FFN_INLINE void multiply_narrow_runs(int size, const ffn_transform *job, const ffn_cpu_factors *m, ffn_cpu_segment s,
                                     float *together) {
  const int64_t length = ffn_run_length(job), floats = (int64_t)job->order * WIDTH;
  if (s.count % floats) memset(together, 0, (size_t)floats * sizeof(float));
  for (int64_t first = 0; first < s.count; first += floats) {
    const int64_t runs = ffn_min(floats, s.count - first) / length;
    move_runs(size, false, job->order, s.scratch + first, runs, together);
    multiply_some(job, m, together, WIDTH, (vec *)(together + floats));
    move_runs(size, true, job->order, s.scratch + first, runs, together);
  }
}

static void multiply(const ffn_transform *job, const ffn_cpu_factors *m, ffn_cpu_segment s) {
  const int64_t size = INT64_C(1) << job->bits;
  float *spare = s.scratch + ffn_round_up(s.count, LANES) + LANES;
  UNROLL
  for (int bits = 0; bits <= LANE_BITS; bits++)
    if (job->bits == bits) multiply_narrow_runs(1 << bits, job, m, s, spare);
  for (float *run = s.scratch; size >= WIDTH && run < s.scratch + s.count; run += ffn_run_length(job))
    for (int64_t column = 0; column < size; column += WIDTH) multiply_some(job, m, run + column, size, (vec *)spare);
}

FFN_INLINE void store(ffn_dtype dtype, ffn_cpu_segment s, int bits, float scale) {
  const bool streams = s.streams && (uintptr_t)s.out % CACHE_LINE == 0;
  for (int64_t i = 0; in_halves(bits) && i < s.count; i += 2 * LANES)
    vec_store_halves(dtype, ffn_element(s.out, dtype, i), vec_load_floats(s.scratch + i) * vec_splat(scale),
                     vec_load_floats(s.scratch + i + LANES) * vec_splat(scale), streams);
  for (int64_t i = 0; !in_halves(bits) && i < s.count; i += LANES)
    vec_store_first(dtype, ffn_element(s.out, dtype, i), vec_load_floats(s.scratch + i) * vec_splat(scale),
                    s.count - i);
  if (s.is_last) finish_streaming();
}

void SIMD(ffn_cpu_hadamard)(const ffn_transform *job, const ffn_cpu_factors *factors, const ffn_cpu_segment *segment) {
  const ffn_cpu_segment s = *segment;
  const char *ahead = s.next_x, *limit = ffn_element(ahead, job->dtype, s.count);
  if (job->bits >= LANE_BITS + RADIX_BITS)
    WITH_DTYPE(load, job->dtype, s, LANE_BITS + RADIX_BITS);
  else
    WITH_DTYPE(load, job->dtype, s, job->bits);
  for (int low = LANE_BITS + RADIX_BITS; low < job->bits; low += RADIX_BITS)
    ahead = job->bits - low == 1   ? pass(1, s, low, ahead, limit)
            : job->bits - low == 2 ? pass(2, s, low, ahead, limit)
                                   : pass(RADIX_BITS, s, low, ahead, limit);
  if (ffn_has_matrix(job)) multiply(job, factors, s);
  WITH_DTYPE(store, job->dtype, s, job->bits, job->scale);
}
