// The memory that an operand covers, for overflow and overlap checks.
#pragma once

#include "common.h"

// No operand, nor the workspace, may span more bytes than this. It keeps all later arithmetic far from overflow.
#define FFN_MAX_BYTES (INT64_C(1) << 52)

// `runs` runs of `run_bytes` bytes, `pitch` bytes apart, the lowest at `start`. Empty if runs is zero.
typedef struct {
  uintptr_t start;
  int64_t runs, run_bytes, pitch;
} ffn_runs;

typedef struct {
  int64_t count, bytes;  // the second is between neighbours, and never negative
} ffn_dimension;

typedef struct {
  const char *name, *part;  // the second is a field of a weight, such as ".scales", or NULL
  const void *data;         // as the caller gave it
  int32_t element_bytes, alignment;
  uint32_t index_limit;  // if it is not zero, each expert has a dense list of int32, which must lie below it
  bool written;
  ffn_runs cover;                       // every element, but also the gaps within a run
  ffn_dimension experts, outer, inner;  // exactly the elements, from cover.start on
} ffn_region;

// Fills in the layout of a strided matrix at region->data. False if it would exceed FFN_MAX_BYTES.
bool ffn_region_span(ffn_region *region, ffn_dtype dtype, int64_t rows, int64_t columns, int64_t row_stride,
                     int64_t column_stride);

// The same for packs, whose strides count bytes.
bool ffn_region_span_packs(ffn_region *region, int32_t pack_bytes, int64_t rows, int64_t columns, int64_t row_stride,
                           int64_t column_stride);

// Makes a region stand for `count` copies of itself, with a stride in the same unit as its others.
bool ffn_region_repeat(ffn_region *region, int64_t count, int64_t stride);

// Whether they share a byte. The first is an output, whose runs have no gaps.
bool ffn_regions_overlap(const ffn_region *output, const ffn_region *other);
