// Rounds a weight to nearest. It is done once, so it is plain C that the compiler may vectorise: one pass refuses what
// the format cannot hold, and a second finds each block's range, chooses its scale and writes its codes.
#include "cpu/quantize.h"

#include <float.h>
#include <inttypes.h>
#include <stdatomic.h>

#include "core/decode.h"
#include "core/error.h"
#include "cpu/simd/scalar.h"
#include "cpu/threads.h"
#include "formats/encoders.h"

enum {
  RUN = 256,              // values that are widened at once; a multiple of every pack
  ITEM_VALUES = 1 << 15,  // that pay for waking a thread
};

typedef struct {
  const ffn_encoding *job;
  int64_t item_rows, items_per_expert;
  float too_large;
  _Atomic int64_t first_bad_row;  // counted through all experts
} task;

typedef struct {
  ffn_place corner;
  int64_t rows, columns;
} patch;

// The largest magnitudes on either side of zero. A NaN counts as the largest of all.
typedef struct {
  float positive, negative;
} range;

// ---- Reading ----

FFN_INLINE void widen_as(ffn_dtype dtype, const ffn_weight_view *weight, ffn_place at, int count, float *restrict to) {
  const char *from = ffn_native_address(dtype, weight, at);
  if (weight->column_stride == 1)
    for (int i = 0; i < count; i++) to[i] = vec_load(dtype, ffn_element(from, dtype, i));
  else
    for (int i = 0; i < count; i++) to[i] = vec_load(dtype, ffn_element(from, dtype, i * weight->column_stride));
}

static void widen(const ffn_weight_view *weight, ffn_place at, int count, float *to) {
  switch (ffn_native_dtype(weight->format)) {
    case FFN_FLOAT32: widen_as(FFN_FLOAT32, weight, at, count, to); break;
    case FFN_FLOAT16: widen_as(FFN_FLOAT16, weight, at, count, to); break;
    default: widen_as(FFN_BFLOAT16, weight, at, count, to);
  }
}

// Magnitudes are in the same order as their bits, and unlike floats those are compared in vectors.
static range range_of(const ffn_weight_view *weight, patch p) {
  int32_t positive = 0, negative = 0;
  float values[RUN];
  for (int64_t row = p.corner.row; row < p.corner.row + p.rows; row++)
    for (int64_t done = 0; done < p.columns; done += RUN) {
      const int count = (int)ffn_min(RUN, p.columns - done);
      widen(weight, (ffn_place){p.corner.expert, row, p.corner.column + done}, count, values);
      for (int i = 0; i < count; i++) {
        const int32_t bits = (int32_t)ffn_bits_of_float(values[i]), opposite = bits ^ INT32_MIN;
        positive = bits > positive ? bits : positive;
        negative = opposite > negative ? opposite : negative;
      }
    }
  return (range){ffn_float_of_bits((uint32_t)positive), ffn_float_of_bits((uint32_t)negative)};
}

static patch rows_of_item(const task *t, int64_t item) {
  const ffn_place corner = {(int32_t)(item / t->items_per_expert), item % t->items_per_expert * t->item_rows, 0};
  return (patch){corner, ffn_min(t->item_rows, t->job->n - corner.row), t->job->k};
}

// ---- Refusing ----

static bool fits(const task *t, patch p) {
  const range r = range_of(&t->job->weight, p);
  return r.positive < t->too_large && r.negative < t->too_large;
}

static void survey_item(void *data, int64_t item, int worker) {
  (void)worker;
  task *t = data;
  patch p = rows_of_item(t, item);
  if (fits(t, p)) return;
  const int64_t last = p.corner.row + p.rows - 1;
  for (p.rows = 1; p.corner.row < last && fits(t, p);) p.corner.row++;
  const int64_t row = p.corner.expert * t->job->n + p.corner.row;
  int64_t first = atomic_load(&t->first_bad_row);
  while (row < first && !atomic_compare_exchange_weak(&t->first_bad_row, &first, row)) continue;
}

static ffn_status refuse(const task *t, int64_t row) {
  const ffn_encoding *job = t->job;
  patch p = {{(int32_t)(row / job->n), row % job->n, 0}, 1, 1};
  while (p.corner.column < job->k - 1 && fits(t, p)) p.corner.column++;
  float value = 0;
  widen(&job->weight, p.corner, 1, &value);
  return ffn_fail(
      FFN_INVALID_ARGUMENT,
      "weight: expected finite values that %s can hold, got %g in expert %d, row %" PRId64 ", column %" PRId64,
      ffn_dtype_name((ffn_dtype)job->out.format.code, NULL), value, p.corner.expert, p.corner.row, p.corner.column);
}

// ---- Scales ----

static float largest_of(ffn_dtype dtype) {
  return dtype == FFN_FLOAT16 ? 65504 : dtype == FFN_BFLOAT16 ? 0x1.fep127F : FLT_MAX;
}

// The next value of the type, up or down, from one that is not negative.
static float neighbour(ffn_dtype dtype, float value, int direction) {
  if (dtype == FFN_FLOAT16) return ffn_widen_float16(narrow_float16(value) + (uint32_t)direction);
  return ffn_float_of_bits(ffn_bits_of_float(value) + (uint32_t)(direction * (dtype == FFN_FLOAT32 ? 1 : 1 << 16)));
}

// Rounded up to its type, so that no value is clipped; but no code may decode to more than the weight's type holds.
static float covering_scale(const ffn_encoding *job, double wanted, double largest_code) {
  const ffn_dtype dtype = job->out.scales.dtype;
  const double most = fmin(largest_of(ffn_native_dtype(job->weight.format)) / largest_code, largest_of(dtype));
  float scale = vec_round(dtype, (float)fmin(wanted, most));
  if (scale < wanted) scale = neighbour(dtype, scale, 1);
  while (scale > most) scale = neighbour(dtype, scale, -1);
  return scale;
}

// The codes run from -8 to 7, so the sign of the scale turns the longer side to the larger value.
static float int4_scale(const ffn_encoding *job, range r) {
  const bool flips = r.positive > r.negative;
  const double longer = flips ? r.positive : r.negative, shorter = flips ? r.negative : r.positive;
  const float scale = covering_scale(job, fmax(longer / 8, shorter / 7.5), 8);
  return flips ? -scale : scale;
}

// The largest value comes to lie from 3.5 to below 7, where 4 and 6 are nearer than any codes of another scale.
static uint8_t mxfp4_exponent(const ffn_encoding *job, float largest) {
  const int64_t most = ffn_bits_of_float(largest_of(ffn_native_dtype(job->weight.format))) >> 23;
  const int64_t exponent = (ffn_bits_of_float(largest) + (1U << 21)) >> 23;
  return (uint8_t)ffn_max(ffn_min(exponent, most) - 2, 0);
}

// Returns what the block's values are to be divided by.
static float write_scale(const ffn_encoding *job, patch block) {
  const ffn_weight_view *out = &job->out;
  const range r = range_of(&job->weight, block);
  const float largest = fmaxf(r.positive, r.negative);
  void *to = (void *)ffn_array_element(&out->scales, block.corner.expert, block.corner.row / out->block_rows,
                                       block.corner.column / out->block_columns);
  if (out->format.code == FFN_FORMAT_MXFP4) {
    *(uint8_t *)to = mxfp4_exponent(job, largest);
    return 2 * ffn_half_of_e8m0(*(uint8_t *)to);
  }
  const double largest_code = out->format.code == FFN_FORMAT_INT8 ? 127 : 448;
  const float scale = out->format.code == FFN_FORMAT_INT4 ? int4_scale(job, r)
                                                          : covering_scale(job, largest / largest_code, largest_code);
  vec_store(out->scales.dtype, to, scale);
  return scale != 0 ? scale : 1;
}

// ---- Codes ----

static void write_codes(const ffn_encoding *job, patch block, float scale) {
  const ffn_weight_view *out = &job->out;
  const ffn_pack pack = ffn_row_of(out->format).pack;
  float values[RUN];
  for (int64_t row = block.corner.row; row < block.corner.row + block.rows; row++)
    for (int64_t done = 0; done < block.columns; done += RUN) {
      const ffn_place at = {block.corner.expert, row, block.corner.column + done};
      int count = (int)ffn_min(RUN, block.columns - done);
      widen(&job->weight, at, count, values);
      while (count % pack.columns) values[count++] = 0;
      uint8_t *to = (uint8_t *)out->data + at.expert * out->expert_stride + row * out->row_stride +
                    at.column / pack.columns * pack.bytes;
#define ENCODE_IF(NAME, name, ...) \
  if (out->format.code == FFN_FORMAT_##NAME) ffn_encode_##name(values, count, scale, to);
      FFN_ENCODED_FORMATS(ENCODE_IF)
    }
}

static void encode_item(void *data, int64_t item, int worker) {
  (void)worker;
  const ffn_encoding *job = ((const task *)data)->job;
  const patch all = rows_of_item(data, item);
  if (!job->out.scales.data) {
    write_codes(job, all, 0);
    return;
  }
  const int64_t height = job->out.block_rows, width = job->out.block_columns, end = all.corner.row + all.rows;
  for (int64_t row = all.corner.row; row < end; row += height)
    for (int64_t column = 0; column < job->k; column += width) {
      const patch block = {
          {all.corner.expert, row, column}, ffn_min(height, end - row), ffn_min(width, job->k - column)};
      write_codes(job, block, write_scale(job, block));
    }
}

static float too_large_for(const ffn_encoding *job) {
  const ffn_format_code format = job->out.format.code;
  if (job->out.scales.dtype == FFN_FLOAT16)
    return 65520.0F * (format == FFN_FORMAT_INT4 ? 7.5F : format == FFN_FORMAT_INT8 ? 127.0F : 448.0F);
#define LIMIT_IF(NAME, name, limit) \
  if (format == FFN_FORMAT_##NAME) return limit;
  FFN_ENCODED_FORMATS(LIMIT_IF)
  __builtin_unreachable();
}

ffn_status ffn_cpu_quantize(const ffn_context *context, const ffn_encoding *job) {
  const int64_t item_rows = ffn_round_up(ffn_ceil_div(ITEM_VALUES, job->k), ffn_max(job->out.block_rows, 1));
  task t = {job, item_rows, ffn_ceil_div(job->n, item_rows), too_large_for(job), INT64_MAX};
  const int64_t items = job->experts * t.items_per_expert;
  const int workers = (int)ffn_max(ffn_min(job->experts * job->n * job->k / ITEM_VALUES, context->threads), 1);
  ffn_cpu_parallel(context, workers, items, survey_item, &t);
  if (t.first_bad_row != INT64_MAX) return refuse(&t, t.first_bad_row);
  ffn_cpu_parallel(context, workers, items, encode_item, &t);
  return FFN_OK;
}
