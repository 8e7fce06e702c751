// How quantised weights lie in a stage of shared memory: as in the checkpoint, a segment of each row.
//
// A stage has a region for each part of the weight: its codes, and any scales and zero points that lie apart. A staged
// row is the aligned 16-byte chunks that cover the segment, so the segment itself may start anywhere in the first. Rows
// are padded to an odd number of chunks, which puts eight of them in different banks.
//
// The copy engine writes such rows only 16 bytes a cycle, and keeps the decoders from shared memory meanwhile. So codes
// that come in powers of two are swizzled instead (see swizzle.cuh): a line of 128 bytes of every row, then the next.
#pragma once

#include <cuda.h>

#include "gpu/decoding/table.h"
#include "gpu/device/layouts.h"

enum {
  FFN_RUN = 32,  // columns that are decoded at once; k is a multiple
  FFN_LINE_BYTES = 128,
  FFN_SWIZZLE_PERIOD = 8 * FFN_LINE_BYTES,
  FFN_BOX_ELEMENT_BYTES = 8,
  FFN_MAX_BOX_PITCH = 256 * FFN_BOX_ELEMENT_BYTES,
};

enum { FFN_CODES, FFN_SCALES, FFN_ZEROS, FFN_PARTS };

// Divides by one multiplication. See divides_exactly in staging.c for when that is exact.
typedef struct {
  uint32_t reciprocal;  // in units of 2^-31
} ffn_divisor;

// Where a part of one weight comes from. A line of its array serves one stored row or several.
typedef struct {
  const char *data;
  const char *begin, *end;  // of what may be read
  int64_t expert_bytes;
  uint32_t line_bytes;
  ffn_divisor rows_in_a_line;
} ffn_part_source;

// A line is a sequence of units, such as blocks or scales.
typedef struct {
  ffn_divisor unit_columns;
  uint32_t unit_bytes;
  uint32_t halves[2];            // where they start in a stage
  uint32_t pitch, line_pitch;    // from row to row, and from one 128 bytes of a row to the next
  uint32_t swizzle;              // the bits of an address that it changes, if any
  uint32_t slack;                // the most bytes before a segment in its first chunk
  uint32_t lanes, rows_at_once;  // a warp copies so many chunks of each of so many rows
  ffn_divisor by_lanes;
  bool in_whole_chunks;  // so none reaches beyond the array
} ffn_part;

typedef struct {
  CUtensorMap boxes[2];  // of each half's codes, if the copy engine brings them
  int box_bytes;         // or 0
  int box_lines;         // of 128 bytes, that a box takes of each row; see map_codes
  ffn_decoder decoder;
  int part_count;
  ffn_part parts[FFN_PARTS];
  ffn_part_source sources[2][FFN_PARTS];  // for each half of a tile
  uint32_t first_row[2], row_step[2];

  ffn_dtype scale_dtype;
  uint32_t scale_high_bytes;          // where a float scale's highest 16 bits start
  uint32_t code_offset, zero_offset;  // of 8-bit integers: 128 if they are stored unsigned
  uint32_t zeros_in_a_word, zero_bits;
} ffn_staging;

// FFN_NO_DECODER if the main loop cannot take the product. Of the layout of x it asks what ffn_is_tidy does.
ffn_decoder ffn_choose_decoder(const ffn_product *p, int loop);
int ffn_decoder_turn(ffn_decoder decoder);

// What a segment's length must be a multiple of.
int ffn_segment_multiple(const ffn_product *p);

// Whether the copy engine can bring the codes. It is several times as fast as a warp.
bool ffn_has_boxes(const ffn_product *p);

// What a stage holds of a tile.
typedef struct {
  int half_rows, segment;
} ffn_stage_size;

int ffn_staged_bytes(const ffn_product *p, ffn_stage_size size);  // a multiple of FFN_SWIZZLE_PERIOD
int ffn_longest_boxed_segment(const ffn_product *p);

ffn_status ffn_plan_staging(const ffn_product *p, ffn_decoder decoder, ffn_stage_size size, bool in_boxes,
                            ffn_staging *staging);
