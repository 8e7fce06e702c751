#include "api/region.h"

#include <stdlib.h>

static bool product_fits(int64_t a, int64_t b, int64_t element_bytes) {
  int64_t product = 0;
  return !__builtin_mul_overflow(a, b, &product) && !__builtin_mul_overflow(product, element_bytes, &product) &&
         product >= -FFN_MAX_BYTES && product <= FFN_MAX_BYTES;
}

static ffn_runs runs_of(uintptr_t start, int64_t run_bytes, ffn_dimension across) {
  if (across.bytes > run_bytes) return (ffn_runs){start, across.count, run_bytes, across.bytes};
  const int64_t merged = run_bytes + (across.count - 1) * across.bytes;
  return (ffn_runs){start, 1, merged, merged};
}

// Strides count units of the alignment.
static bool span(ffn_region *region, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride) {
  const int64_t bytes = region->element_bytes, unit = region->alignment;
  region->cover.runs = 0;
  if (!product_fits(ffn_max(rows, 1), ffn_max(columns, 1), bytes)) return false;
  if (rows == 0 || columns == 0) return true;
  if (!product_fits(rows - 1, row_stride, unit) || !product_fits(columns - 1, column_stride, unit)) return false;

  const int64_t row_step = rows > 1 ? row_stride * unit : 0, column_step = columns > 1 ? column_stride * unit : 0;
  const ffn_dimension down = {rows, llabs(row_step)}, across = {columns, llabs(column_step)};
  region->experts = (ffn_dimension){1, 0};
  region->outer = down.bytes >= across.bytes ? down : across;
  region->inner = down.bytes >= across.bytes ? across : down;
  const int64_t lowest = ffn_min((rows - 1) * row_step, 0) + ffn_min((columns - 1) * column_step, 0);
  const int64_t line_bytes = (region->inner.count - 1) * region->inner.bytes + bytes;
  region->cover = runs_of((uintptr_t)region->data + (uintptr_t)lowest, line_bytes, region->outer);
  return true;
}

bool ffn_region_span(ffn_region *region, ffn_dtype dtype, int64_t rows, int64_t columns, int64_t row_stride,
                     int64_t column_stride) {
  region->element_bytes = region->alignment = (int32_t)ffn_element_bytes(dtype);
  return span(region, rows, columns, row_stride, column_stride);
}

bool ffn_region_span_packs(ffn_region *region, int32_t pack_bytes, int64_t rows, int64_t columns, int64_t row_stride,
                           int64_t column_stride) {
  region->element_bytes = pack_bytes;
  region->alignment = 1;
  return span(region, rows, columns, row_stride, column_stride);
}

static uintptr_t end_of(const ffn_runs *r) { return r->start + (uintptr_t)((r->runs - 1) * r->pitch + r->run_bytes); }

bool ffn_region_repeat(ffn_region *region, int64_t count, int64_t stride) {
  if (!product_fits(count - 1, stride, region->alignment)) return false;
  const int64_t step = stride * region->alignment;
  const uintptr_t start = region->cover.start;
  region->experts = (ffn_dimension){count, llabs(step)};
  region->cover = runs_of(start + (uintptr_t)ffn_min((count - 1) * step, 0), (int64_t)(end_of(&region->cover) - start),
                          region->experts);
  return true;
}

// Whether (first + i · step) mod period < window for some i below count, in as many rounds as Euclid's algorithm takes.
// The remainder is lowest just after each time that it wraps round, and those values, mirrored within the window, are
// such a sequence again, with `step` as its period.
static bool enters_window(int64_t count, int64_t first, int64_t step, int64_t period, int64_t window) {
  while (count > 0) {
    first %= period;
    step %= period;
    if (first < window) return true;
    const int64_t next_period = step;
    count = (first + (count - 1) * step) / period;
    first = window - 1 - first + period;
    step = period;
    period = next_period;
  }
  return false;
}

static bool runs_overlap(const ffn_runs *a, const ffn_runs *b) {
  if (a->runs == 0 || b->runs == 0 || end_of(a) <= b->start || end_of(b) <= a->start) return false;
  // Column slices of one buffer interleave without meeting. Of the runs of a that reach into b's span, one meets b if
  // its last byte lies early enough in one of b's pitches.
  const int64_t last_byte = (int64_t)(a->start - b->start) + a->run_bytes - 1;
  const int64_t first_run = last_byte < 0 ? ffn_ceil_div(-last_byte, a->pitch) : 0;
  const int64_t end_run = ffn_min(ffn_ceil_div((int64_t)(end_of(b) - a->start), a->pitch), a->runs);
  return enters_window(end_run - first_run, last_byte + first_run * a->pitch, a->pitch, b->pitch,
                       a->run_bytes + b->run_bytes - 1);
}

// Of one expert's matrix. Dense lines are runs themselves; others are taken one by one, as runs of one element.
static bool matrix_overlaps(const ffn_runs *output, const ffn_region *region, uintptr_t start) {
  const ffn_runs first_line = runs_of(start, region->element_bytes, region->inner);
  if (first_line.runs == 1) {
    const ffn_runs lines = runs_of(start, first_line.run_bytes, region->outer);
    return runs_overlap(output, &lines);
  }
  ffn_runs line = first_line;
  for (int64_t i = 0; i < region->outer.count; i++, line.start += (uintptr_t)region->outer.bytes)
    if (runs_overlap(output, &line)) return true;
  return false;
}

bool ffn_regions_overlap(const ffn_region *output, const ffn_region *other) {
  if (!runs_overlap(&output->cover, &other->cover)) return false;
  for (int64_t expert = 0; expert < other->experts.count; expert++)
    if (matrix_overlaps(&output->cover, other, other->cover.start + (uintptr_t)(expert * other->experts.bytes)))
      return true;
  return false;
}
