// Copies a piece of x that cannot be packed where it lies. Bound by the caches.
//
// A norm needs whole rows, and threads pack by columns. So whichever first meets a row finds its moments, and leaves
// them for the others. Nobody waits: two that race find the same bits. Pieces start at different tokens, so few do.
//
// Lanes add a run of terms in order. The runs are added in float64.
#include <math.h>
#include <stdatomic.h>

#include "cpu/kernels/operand.h"

enum { RUN = 32 * LANES };

typedef union {
  uint64_t bits;
  struct {
    float mean, factor;
  };
} moments;

// The mean of x - centre, or of its square.
FFN_INLINE float mean_of(ffn_dtype dtype, const void *row, int64_t length, float centre, bool squares) {
  double total = 0;
  int64_t i = 0;
  while (i + LANES <= length) {
    vec sums = vec_zero();
    for (const int64_t end = ffn_min(i + RUN, length); i + LANES <= end; i += LANES) {
      vec value = vec_load(dtype, ffn_element(row, dtype, i)) - vec_splat(centre);
      if (squares) value *= value;
      sums += value;
    }
    total += vec_sum(sums);
  }
  float tail[LANES];
  vec_store_floats(tail, vec_gather(dtype, ffn_element(row, dtype, i), 1, length - i) - vec_splat(centre));
  for (int64_t lane = 0; lane < length - i; lane++) total += squares ? tail[lane] * tail[lane] : tail[lane];
  return (float)(total / (double)length);
}

static moments moments_of(const ffn_cpu_copy *copy, int64_t row, const void *values) {
  const ffn_product *p = copy->product;
  moments found = {atomic_load_explicit(&copy->moments[row], memory_order_relaxed)};
  if (found.bits) return found;
  found.mean = p->norm.centres ? WITH_DTYPE(mean_of, p->x_dtype, values, p->k, 0, false) : 0;
  found.factor = 1 / sqrtf(WITH_DTYPE(mean_of, p->x_dtype, values, p->k, found.mean, true) + p->norm.epsilon);
  atomic_store_explicit(&copy->moments[row], found.bits, memory_order_relaxed);
  return found;
}

FFN_INLINE void permute(ffn_dtype dtype, void *to, const void *row, int64_t stride, const int32_t *columns,
                        int64_t count) {
  for (int64_t i = 0; i < count; i++)
    memcpy(ffn_element(to, dtype, i), ffn_element(row, dtype, columns[i] * stride), (size_t)ffn_dtype_bytes(dtype));
}

// The piece's columns of a row, as floats.
static void read_columns(const ffn_cpu_copy *copy, ffn_dtype dtype, const void *row, int64_t stride, float *to) {
  if (!copy->permutation) {
    const ffn_operand from = {ffn_element(row, dtype, copy->begin * stride), stride, stride};
    widen(dtype, from, 1, copy->columns, to, 0);
    return;
  }
  for (int64_t i = 0; i < copy->columns; i += LANES) {
    float dense[LANES] = {0};
    WITH_DTYPE(permute, dtype, dense, row, stride, copy->permutation + i, ffn_min(LANES, copy->columns - i));
    vec_store_floats(to + i, WITH_DTYPE(vec_load, dtype, dense));
  }
}

// `gains` and `biases` are only read if the norm has them.
static void normalize(const ffn_norm_view *norm, moments row, const float *gains, const float *biases, float *values,
                      int64_t count) {
  for (int64_t i = 0; i < count; i += LANES) {
    vec value =
        vec_round(norm->step_dtype, (vec_load_floats(values + i) - vec_splat(row.mean)) * vec_splat(row.factor));
    if (norm->gain.data) value *= vec_load_floats(gains + i) + vec_splat(norm->offset);
    if (norm->bias.data) value += vec_load_floats(biases + i);
    vec_store_floats(values + i, value);
  }
}

FFN_INLINE void store_row(ffn_dtype dtype, void *to, const float *values, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES)
    vec_store_first(dtype, ffn_element(to, dtype, i), vec_load_floats(values + i), count - i);
}

static void copy_unchanged(const ffn_cpu_copy *copy, const void *row, void *to) {
  if (copy->permutation)
    WITH_DTYPE(permute, copy->dtype, to, row, 1, copy->permutation, copy->columns);
  else
    memcpy(to, ffn_element(row, copy->dtype, copy->begin), (size_t)(copy->columns * ffn_dtype_bytes(copy->dtype)));
}

// Takes LANES tokens at a time, so that dense columns are transposed as vectors.
static void copy_strided(const ffn_cpu_copy *copy) {
  enum { WIDTH = 3 * FFN_CPU_MOST_COPIED / 16 };  // the scratch holds 16 such rows
  const ffn_dtype dtype = copy->product->x_dtype;
  for (int64_t column = 0; column < copy->columns; column += WIDTH)
    for (int64_t first = 0; first < copy->tokens; first += LANES) {
      const int64_t tokens = ffn_min(LANES, copy->tokens - first), columns = ffn_min(WIDTH, copy->columns - column);
      const ffn_operand from = operand_at(dtype, copy->x, copy->first + first, copy->begin + column);
      widen(dtype, from, tokens, columns, copy->scratch, WIDTH);
      for (int64_t i = 0; i < tokens; i++) {
        void *to = ffn_element(copy->to, copy->dtype, (first + i) * copy->columns + column);
        WITH_DTYPE(store_row, copy->dtype, to, copy->scratch + i * WIDTH, columns);
      }
    }
}

static void copy_rows(const ffn_cpu_copy *copy) {
  const ffn_product *p = copy->product;
  const ffn_norm_view *norm = &p->norm;
  float *values = copy->scratch, *gains = values + FFN_CPU_MOST_COPIED, *biases = gains + FFN_CPU_MOST_COPIED;
  if (norm->gain.data) read_columns(copy, norm->gain.dtype, norm->gain.data, norm->gain.column_stride, gains);
  if (norm->bias.data) read_columns(copy, norm->bias.dtype, norm->bias.data, norm->bias.column_stride, biases);

  int64_t token = norm->is_present ? copy->begin * copy->tokens / p->k : 0;
  for (int64_t done = 0; done < copy->tokens; done++, token = token + 1 < copy->tokens ? token + 1 : 0) {
    const int64_t position = copy->first + token;
    const int64_t row = p->groups.order ? p->groups.order[position] / p->groups.rows_per_x : position;
    const void *from = operand_at(p->x_dtype, copy->x, row, 0).data;
    void *to = ffn_element(copy->to, copy->dtype, token * copy->columns);
    if (!norm->is_present && copy->dtype == p->x_dtype) {
      copy_unchanged(copy, from, to);
      continue;
    }
    read_columns(copy, p->x_dtype, from, 1, values);
    if (norm->is_present) normalize(norm, moments_of(copy, row, from), gains, biases, values, copy->columns);
    WITH_DTYPE(store_row, copy->dtype, to, values, copy->columns);
  }
}

void SIMD(ffn_cpu_prologue)(const ffn_cpu_copy *copy) {
  if (copy->x.column_stride == 1)
    copy_rows(copy);
  else
    copy_strided(copy);
}
