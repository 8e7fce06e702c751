#include "api/region.h"

#include <stdlib.h>

static bool product_fits(int64_t a, int64_t b, int64_t element_bytes) {
  int64_t product = 0;
  return !__builtin_mul_overflow(a, b, &product) && !__builtin_mul_overflow(product, element_bytes, &product) &&
         product >= -FFN_MAX_BYTES && product <= FFN_MAX_BYTES;
}

static void merge_runs_without_gaps(ffn_region *region) {
  if (region->pitch > region->run_bytes) return;
  region->run_bytes += (region->runs - 1) * region->pitch;
  region->pitch = region->run_bytes;
  region->runs = 1;
}

bool ffn_region_span(ffn_region *region, ffn_dtype dtype, int64_t rows, int64_t columns, int64_t row_stride,
                     int64_t column_stride) {
  const int64_t bytes = ffn_element_bytes(dtype);
  region->alignment = bytes;
  region->runs = 0;
  if (!product_fits(ffn_max(rows, 1), ffn_max(columns, 1), bytes)) return false;
  if (rows == 0 || columns == 0) return true;
  if (!product_fits(rows - 1, row_stride, bytes) || !product_fits(columns - 1, column_stride, bytes)) return false;

  const int64_t row_step = rows > 1 ? row_stride * bytes : 0, column_step = columns > 1 ? column_stride * bytes : 0;
  const int64_t down = (rows - 1) * row_step, across = (columns - 1) * column_step;
  const bool runs_are_rows = llabs(row_step) >= llabs(column_step);
  region->start = (uintptr_t)region->data + (uintptr_t)(ffn_min(down, 0) + ffn_min(across, 0));
  region->runs = runs_are_rows ? rows : columns;
  region->run_bytes = llabs(runs_are_rows ? across : down) + bytes;
  region->pitch = llabs(runs_are_rows ? row_step : column_step);
  merge_runs_without_gaps(region);
  return true;
}

static uintptr_t end_of(const ffn_region *region) {
  return region->start + (uintptr_t)((region->runs - 1) * region->pitch + region->run_bytes);
}

bool ffn_region_repeat(ffn_region *region, int64_t count, int64_t stride) {
  if (!product_fits(count - 1, stride, region->alignment)) return false;
  const int64_t step = stride * region->alignment;
  region->run_bytes = (int64_t)(end_of(region) - region->start);
  region->start += (uintptr_t)ffn_min((count - 1) * step, 0);
  region->runs = count;
  region->pitch = llabs(step);
  merge_runs_without_gaps(region);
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

bool ffn_regions_overlap(const ffn_region *a, const ffn_region *b) {
  if (a->runs == 0 || b->runs == 0 || end_of(a) <= b->start || end_of(b) <= a->start) return false;
  // Column slices of one buffer interleave without meeting. Of the runs of a that reach into b's span, one meets b if
  // its last byte lies early enough in one of b's pitches.
  const int64_t last_byte = (int64_t)(a->start - b->start) + a->run_bytes - 1;
  const int64_t first_run = last_byte < 0 ? ffn_ceil_div(-last_byte, a->pitch) : 0;
  const int64_t end_run = ffn_min(ffn_ceil_div((int64_t)(end_of(b) - a->start), a->pitch), a->runs);
  return enters_window(end_run - first_run, last_byte + first_run * a->pitch, a->pitch, b->pitch,
                       a->run_bytes + b->run_bytes - 1);
}
