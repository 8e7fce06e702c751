// Brings a tile's quantised rows into a stage, and finds them there again. See staging.h.
#pragma once

#include "gpu/decoding/staging.h"
#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx_sm90.cuh"
#include "gpu/device/swizzle.cuh"

// The weight rows of a tile, in two halves (see epilogue.cuh).
struct weight_tile {
  int32_t expert;
  int column, half_width;

  __device__ int first_row(const ffn_product &p, int half) const {
    return (int)first_row_of_half(p, half, column, half_width);
  }
  __device__ int rows(const ffn_product &p, int half) const { return min((int)p.n - first_row(p, half), half_width); }
};

DEVICE uint32_t quotient(uint32_t value, ffn_divisor divisor) { return __umulhi(2 * value, divisor.reciprocal); }

// The bytes of a line before the unit that holds `column`.
DEVICE uint32_t bytes_before(const ffn_part &part, uint32_t column) {
  return quotient(column, part.unit_columns) * part.unit_bytes;
}

// One part of the rows of one half.
struct part_rows {
  const ffn_part_source &source;
  const char *origin;
  uint32_t first, step;

  __device__ part_rows(const ffn_product &p, const ffn_staging &s, weight_tile tile, int half, int part)
      : source(s.sources[half][part]),
        origin(source.data + tile.expert * source.expert_bytes),
        first(s.first_row[half] + tile.first_row(p, half) * s.row_step[half]),
        step(s.row_step[half]) {}

  __device__ uint32_t stored_row(uint32_t row) const { return first + row * step; }
  __device__ const char *line(uint32_t row) const {
    return origin + (uint64_t)quotient(stored_row(row), source.rows_in_a_line) * source.line_bytes;
  }
};

// A chunk that may reach beyond an end of its array.
DEVICE void copy_within(const ffn_part_source &source, uint32_t target, const char *chunk) {
  if (chunk >= source.begin && chunk + FFN_CHUNK_BYTES <= source.end) return stream_async(target, chunk);
  ROLLED
  for (int i = chunk < source.begin ? (int)(source.begin - chunk) : 0; i < FFN_CHUNK_BYTES && chunk + i < source.end;
       i++)
    in_shared<char>(target + i) = chunk[i];
  __threadfence_block();  // the stage's barrier waits only for asynchronous copies
}

// Columns [first, end) of a tile's weights, and where they are staged.
struct segment {
  uint32_t address, first, end;
};

// Copies one part of one half. Made by each of 2^shift warps, with its number.
class part_copier {
 public:
  __device__ __forceinline__ part_copier(const ffn_product &p, const ffn_staging &s, weight_tile tile, int half,
                                         int which, int warp = 0, int shift = 0)
      : part(s.parts[which]), rows(p, s, tile, half, which), step(part.rows_at_once << shift) {
    const uint32_t lane = threadIdx.x % WARP, row_in_warp = quotient(lane, part.by_lanes);
    const int count = tile.rows(p, half), own_row = warp * part.rows_at_once + row_in_warp;
    safe_from = start_of_chunk(rows.line(0)) < rows.source.begin ? FFN_CHUNK_BYTES : 0;
    safe_until = (int)ffn_min(rows.source.end - rows.line(count - 1) - FFN_CHUNK_BYTES, INT32_MAX);
    rows_left = row_in_warp < part.rows_at_once ? count - own_row : 0;
    rows.first = rows.stored_row(own_row);
    rows.step *= step;
    window = part.halves[half] + own_row * part.pitch;
    own_chunk = (lane - row_in_warp * part.lanes) * FFN_CHUNK_BYTES;
  }

  // Only starts to.
  __device__ __forceinline__ void copy(segment columns) const {
    const uint32_t skipped = bytes_before(part, columns.first), pitch = step * part.pitch;
    const uint32_t bytes = bytes_before(part, columns.end - 1) + part.unit_bytes - skipped + part.slack;
    const bool is_inside = part.in_whole_chunks || ((int)skipped >= safe_from && (int)(skipped + bytes) <= safe_until);
    ROLLED
    for (uint32_t at = own_chunk; at < bytes; at += WARP * FFN_CHUNK_BYTES) {
      part_rows chunks = rows;
      chunks.origin = computed_once(rows.origin + skipped + at);
      uint32_t target = columns.address + window + at / FFN_LINE_BYTES * part.line_pitch + at % FFN_LINE_BYTES;
      const auto copy_next = [&](auto copy) {
        copy(target ^ target / 8 & part.swizzle, start_of_chunk(chunks.line(0)));
        chunks.first = computed_once(chunks.first + chunks.step);
        target = computed_once(target + pitch);
      };
      int left = rows_left;
      if (is_inside) {
        ROLLED
        for (; left > 3 * step; left -= 4 * step) {
          UNROLL
          for (int i = 0; i < 4; i++) copy_next(stream_async);
        }
        ROLLED
        for (; left > 0; left -= step) copy_next(stream_async);
      }
      ROLLED
      for (; left > 0; left -= step)
        copy_next([&](uint32_t to, const char *chunk) { copy_within(rows.source, to, chunk); });
    }
  }

 private:
  const ffn_part &part;
  part_rows rows;  // the lane's own
  int step, rows_left;
  uint32_t window, own_chunk;
  int safe_from, safe_until;  // the bytes of a line whose chunks lie within the array
};

// Called by one thread, before it arrives at the barrier. Asks the copy engine for the codes of both halves.
DEVICE void stage_boxes(const ffn_product &p, const ffn_staging &s, weight_tile tile, segment columns, uint32_t full,
                        bool evict_first) {
  const ffn_part &codes = s.parts[FFN_CODES];
  const uint32_t first = bytes_before(codes, columns.first) / FFN_CHUNK_BYTES * FFN_CHUNK_BYTES;
  const uint32_t first_line = first / FFN_LINE_BYTES, last_line = bytes_before(codes, columns.end - 1) / FFN_LINE_BYTES;
  const bool has_all_lines = s.box_lines > 1;
  const uint32_t boxes = codes.swizzle && !has_all_lines ? last_line + 1 - first_line : 1;
  const int halves = tile.rows(p, 1) > 0 ? 2 : 1, line = has_all_lines ? first_line : 0;
  barrier_expect(full, halves * boxes * s.box_bytes);
  ROLLED
  for (uint32_t box = 0; box < boxes; box++) {
    const int element = has_all_lines ? 0 : (first + box * FFN_LINE_BYTES) / FFN_BOX_ELEMENT_BYTES;
    UNROLL
    for (int half = 0; half < 2; half++)
      if (half < halves)
        load_box_4d(columns.address + codes.halves[half] + box * codes.line_pitch, &s.boxes[half],
                    {element, tile.first_row(p, half), line, tile.expert}, full, evict_first);
  }
}

// Where a row's column 0 would lie in each part, if all of the row were staged.
struct staged_row {
  uint32_t part[FFN_PARTS];
  uint32_t swizzled_codes, rows_below;  // the second counts bytes, and is known at compile time
  uint32_t zero_shift;                  // of a 4-bit zero point within its byte
};

// Where one row of a tile lies in any stage. A row that does not exist repeats the last that does, or is stale; its
// sums are dropped.
struct row_place {
  uint32_t part[FFN_PARTS], swizzled_codes, zero_shift = 0;

  __device__ __forceinline__ row_place(const ffn_product &p, const ffn_staging &s, weight_tile tile, int half, int row)
      : swizzled_codes(s.parts[FFN_CODES].halves[half] + swizzled_chunk(row, 0)) {
    row = max(min(row, tile.rows(p, half) - 1), 0);
    UNROLL
    for (int i = 0; i < FFN_PARTS; i++) {
      part[i] = s.parts[i].halves[half] + row * s.parts[i].pitch;
      if (i >= s.part_count || (s.parts[i].slack == 0 && i != FFN_ZEROS)) continue;
      const part_rows lines(p, s, tile, half, i);
      const uint32_t bit = i == FFN_ZEROS ? (lines.stored_row(row) & s.zeros_in_a_word - 1) * s.zero_bits : 0;
      part[i] += ((uint32_t)(uintptr_t)lines.line(row) + bit / 8) % FFN_CHUNK_BYTES;
      zero_shift |= bit % 8;
    }
  }

  __device__ __forceinline__ staged_row in_stage(const ffn_staging &s, segment columns) const {
    constexpr uint32_t IN_CHUNK = FFN_CHUNK_BYTES - 1;
    staged_row staged = {.zero_shift = zero_shift};
    UNROLL
    for (int i = 0; i < FFN_PARTS; i++) {
      const uint32_t skipped = bytes_before(s.parts[i], columns.first);
      staged.part[i] = columns.address - skipped + (part[i] & ~IN_CHUNK | part[i] + skipped & IN_CHUNK);
    }
    const ffn_part &codes = s.parts[FFN_CODES];
    const uint32_t lines_skipped = bytes_before(codes, columns.first) / FFN_LINE_BYTES;
    staged.swizzled_codes = columns.address - lines_skipped * codes.line_pitch + swizzled_codes;
    return staged;
  }
};

struct staged_rows {
  staged_row at[4];
};

// The four weight rows that a lane holds of the tensor cores' operands: in each half, two that are 8 apart.
struct lane_rows {
  row_place at[4];

  // `first` is the warp's first row in each half. A warp that reads only one half may have it listed first.
  __device__ __forceinline__ lane_rows(const ffn_product &p, const ffn_staging &s, weight_tile tile, int first,
                                       int first_half = 0)
      : at{place(p, s, tile, first, 0, first_half), place(p, s, tile, first, 1, first_half),
           place(p, s, tile, first, 2, first_half), place(p, s, tile, first, 3, first_half)} {}

  DEVICE row_place place(const ffn_product &p, const ffn_staging &s, weight_tile tile, int first, int i,
                         int first_half = 0) {
    return {p, s, tile, i / 2 ^ first_half, first + i % 2 * 8 + (int)threadIdx.x % WARP / 4};
  }

  __device__ __forceinline__ staged_rows in_stage(const ffn_staging &s, segment columns) const {
    staged_rows staged;
    UNROLL
    for (int i = 0; i < 4; i++) {
      staged.at[i] = at[i].in_stage(s, columns);
      staged.at[i].swizzled_codes = staged.at[i / 2 * 2].swizzled_codes;
      staged.at[i].rows_below = i % 2 * FFN_SWIZZLE_PERIOD;
    }
    return staged;
  }
};
