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

static bool touches(const ffn_region *region, uintptr_t start, uintptr_t end) {
  if (end <= region->start) return false;
  const int64_t last_run = ffn_min((int64_t)(end - 1 - region->start) / region->pitch, region->runs - 1);
  return region->start + (uintptr_t)(last_run * region->pitch + region->run_bytes) > start;
}

bool ffn_regions_overlap(const ffn_region *a, const ffn_region *b) {
  if (a->runs == 0 || b->runs == 0 || end_of(a) <= b->start || end_of(b) <= a->start) return false;
  // Column slices of one buffer interleave without meeting, so look at each run.
  const ffn_region *few = a->runs < b->runs ? a : b, *many = few == a ? b : a;
  for (int64_t run = 0; run < few->runs; run++) {
    const uintptr_t start = few->start + (uintptr_t)(run * few->pitch);
    if (touches(many, start, start + (uintptr_t)few->run_bytes)) return true;
  }
  return false;
}
