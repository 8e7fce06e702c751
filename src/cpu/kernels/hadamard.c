// The Hadamard transform of a few whole runs. Bound by memory, or with a large M by FMAs.
//
// The runs are widened into scratch, where S is applied three bits at a time and then M. The first bits are done on the
// way in, and without M the last on the way out. The passes between prefetch the next segment.
//
// Bits are taken from the lowest up, and each sum over M is in order of its columns.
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

FFN_INLINE void load(ffn_dtype dtype, ffn_cpu_segment s, int bits) {
  int64_t first = 0;
  for (; first + RADIX * LANES <= s.count; first += RADIX * LANES) {
    vec v[RADIX];
    UNROLL
    for (int i = 0; i < RADIX; i++) v[i] = vec_load(dtype, ffn_element(s.x, dtype, first + i * LANES));
    for (int64_t line = 0; line < RADIX * LANES * ffn_dtype_bytes(dtype); line += CACHE_LINE)
      prefetch_to_l2(ffn_element(s.out, dtype, first) + line);
    first_bits(v, bits, s.scratch + first);
  }
  vec tail[RADIX];
  for (int64_t i = 0, at = first; i < RADIX; i++, at += LANES)
    tail[i] = at < s.count ? vec_gather(dtype, ffn_element(s.x, dtype, at), 1, s.count - at) : vec_zero();
  first_bits(tail, bits, s.scratch + first);
}

// Transforms `bits` bits from `low` on, from scratch to `target`. Returns how far it has prefetched.
FFN_INLINE const char *pass(ffn_dtype dtype, int bits, ffn_cpu_segment s, int low, void *target, float scale,
                            const char *ahead, const char *limit) {
  const int64_t stride = INT64_C(1) << low;
  for (int64_t group = 0; group < s.count; group += stride << bits)
    for (int64_t first = group; first < group + stride; first += LANES) {
      vec v[RADIX] = {0};
      UNROLL
      for (int i = 0; i < 1 << bits; i++) v[i] = vec_load_floats(s.scratch + first + i * stride);
      butterflies(v, bits);
      UNROLL
      for (int i = 0; i < 1 << bits; i++)
        vec_store(dtype, ffn_element(target, dtype, first + i * stride), v[i] * vec_splat(scale));
      for (int line = 0; line < ffn_ceil_div(LANES << bits, CACHE_LINE / 2) && ahead < limit;
           line++, ahead += CACHE_LINE)
        prefetch_to_l2(ahead);
    }
  return ahead;
}

FFN_INLINE const char *pass_of(ffn_dtype dtype, int bits, ffn_cpu_segment s, int low, void *target, float scale,
                               const char *ahead, const char *limit) {
  return bits == 1   ? pass(dtype, 1, s, low, target, scale, ahead, limit)
         : bits == 2 ? pass(dtype, 2, s, low, target, scale, ahead, limit)
                     : pass(dtype, RADIX_BITS, s, low, target, scale, ahead, limit);
}

// Replaces `width` columns of a run, which is [order, size], with M times them. `strip` holds them meanwhile.
FFN_INLINE void multiply_columns(int vectors, const ffn_cpu_factors *m, int32_t order, float *columns, int64_t size,
                                 int64_t width, float *strip) {
  for (int64_t i = 0; i < (int64_t)order * vectors; i++)
    vec_store_floats(strip + i * LANES, vec_load_floats(columns + i / vectors * size + i % vectors * LANES));
  for (int32_t a = 0; a < order; a += HEIGHT) {
    vec sums[HEIGHT][VECTORS];
    const float *rows[HEIGHT];
    UNROLL
    for (int r = 0; r < HEIGHT; r++) {
      rows[r] = m->table + m->row[ffn_min(a + r, order - 1)];
      sums[r][0] = sums[r][1] = vec_zero();
    }
    for (int64_t b = 0; b < order; b++) {
      UNROLL
      for (int i = 0; i < HEIGHT * vectors; i++)
        vec_accumulate(&sums[i / vectors][i % vectors], vec_splat(rows[i / vectors][m->column[b]]),
                       vec_load_floats(strip + (b * vectors + i % vectors) * LANES));
    }
    UNROLL
    for (int i = 0; i < HEIGHT * vectors; i++)
      if (a + i / vectors < order)
        vec_store_first(FFN_FLOAT32, columns + (a + i / vectors) * size + i % vectors * LANES,
                        sums[i / vectors][i % vectors], width);
  }
}

static void multiply(const ffn_transform *job, const ffn_cpu_factors *m, ffn_cpu_segment s) {
  const int64_t size = INT64_C(1) << job->bits;
  float *strip = s.scratch + ffn_round_up(s.count, LANES) + LANES;
  for (float *run = s.scratch; run < s.scratch + s.count; run += ffn_run_length(job)) {
    if (size <= LANES) multiply_columns(1, m, job->order, run, size, size, strip);
    for (int64_t column = 0; size > LANES && column < size; column += VECTORS * LANES)
      multiply_columns(VECTORS, m, job->order, run + column, size, LANES, strip);
  }
}

FFN_INLINE void store(ffn_dtype dtype, ffn_cpu_segment s, float scale) {
  for (int64_t i = 0; i < s.count; i += LANES)
    vec_store_first(dtype, ffn_element(s.out, dtype, i), vec_load_floats(s.scratch + i) * vec_splat(scale),
                    s.count - i);
}

void SIMD(ffn_cpu_hadamard)(const ffn_transform *job, const ffn_cpu_factors *factors, const ffn_cpu_segment *segment) {
  const ffn_cpu_segment s = *segment;
  const char *ahead = s.next_x, *limit = ffn_element(ahead, job->dtype, s.count);
  WITH_DTYPE(load, job->dtype, s, job->bits);
  for (int low = LANE_BITS + RADIX_BITS; low < job->bits; low += RADIX_BITS) {
    if (low + RADIX_BITS >= job->bits && !ffn_has_matrix(job)) {
      WITH_DTYPE(pass_of, job->dtype, job->bits - low, s, low, s.out, job->scale, ahead, limit);
      return;
    }
    ahead = pass_of(FFN_FLOAT32, job->bits - low, s, low, s.scratch, 1, ahead, limit);
  }
  if (ffn_has_matrix(job)) multiply(job, factors, s);
  WITH_DTYPE(store, job->dtype, s, job->scale);
}
