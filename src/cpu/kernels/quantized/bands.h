// The way through a block that the two main loops over units share.
//
// A block's rows are cut into LANES streams, because several long streams read memory faster than one. A band is one
// row of each and CHUNK columns. It is unpacked into the cache, and then meets every token, a tile of them at a time.
#pragma once

#include "core/decode.h"
#include "cpu/kernels/quantized/inputs.h"

enum {
  TILE_TOKENS = REGISTERS / 8,  // so that a tile's sums take half of the registers
  X_SPAN_BYTES = 256 << 10,     // half of a small second-level cache
};

// The same bytes of every stream.
typedef struct {
  const char *first;
  int64_t pitch, bytes;
} stream_part;

// A band against all tokens.
typedef struct {
  band weights;
  const char *x;  // the first token's first unit
  int64_t units, tokens;
  int64_t k;         // of the whole product
  vec *sums;         // for each token, a lane for each stream
  stream_part next;  // what unpacking the next band will ask memory for
} band_product;

typedef void band_multiplier(const band_product *p);

// An initialiser would clear unused tokens too, and with a slow instruction.
FFN_INLINE void clear_tile(vec tile[][BAND_VECTORS], int width) {
  UNROLL
  for (int i = 0; i < width * BAND_VECTORS; i++) tile[i / BAND_VECTORS][i % BAND_VECTORS] = vec_zero();
}

// The beginning of each, which no earlier step has asked for.
FFN_INLINE void prefetch_streams(bool to_l1, const void *first, int64_t pitch, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += CACHE_LINE)
    for (int stream = 0; stream < LANES; stream++) prefetch_stream(to_l1, (const char *)first + stream * pitch + line);
}

// Unpacking asks for a band's worth at once, and waits. So each tile of tokens asks for a line of every stream earlier.
FFN_INLINE void prefetch_for_tile(const band_product *p, int64_t tile) {
  if (tile * CACHE_LINE < p->next.bytes) prefetch_streams(false, p->next.first + tile * CACHE_LINE, p->next.pitch, 1);
}

FFN_INLINE const char *row_of_block(const ffn_cpu_block *block, int64_t row) {
  const ffn_weight_view *weight = block->weight;
  const char *expert = (const char *)weight->data + block->expert * weight->expert_stride;
  return expert + ffn_stored_row(weight, block->first_row + row) * weight->row_stride;
}

FFN_INLINE void start_streams(const ffn_cpu_block *block, int64_t stream_rows) {
  const ffn_weight_view *weight = block->weight;
  const int64_t row = ffn_stored_row(weight, block->first_row), rows = stream_rows * weight->row_step;
  if (weight->scales.data && weight->block_rows == 1)
    prefetch_streams(block->streams_to_l1, ffn_array_element(&weight->scales, block->expert, row, 0),
                     rows * weight->scales.row_stride * ffn_element_bytes(weight->scales.dtype), SCALES_AHEAD_BYTES);
  prefetch_streams(block->streams_to_l1, row_of_block(block, 0), rows * weight->row_stride, AHEAD_BYTES);
}

// Puts one token's sums in the order of the rows. They lie `stride` apart, with a lane for each stream. What a partial
// square writes beyond a stream's end is overwritten, since the streams go upwards and the squares downwards.
FFN_INLINE void deliver_streams(const vec *sums, int64_t stride, int64_t stream_rows, float *to) {
  for (int64_t first = (stream_rows - 1) / LANES * LANES; first >= 0; first -= LANES) {
    vec square[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) square[i] = sums[ffn_min(first + i, stream_rows - 1) * stride];
    vec_transpose(square);
    UNROLL
    for (int stream = 0; stream < LANES; stream++) vec_store_floats(to + stream * stream_rows + first, square[stream]);
  }
}

// `x_unit_bytes` is what one unit of one token takes.
FFN_INLINE void multiply_bands(const ffn_cpu_block *block, int64_t x_unit_bytes, band_multiplier *multiply) {
  const int64_t tokens = block->tokens, k = block->k, stream_rows = ffn_ceil_div(block->rows, LANES);
  const int64_t span = ffn_max(X_SPAN_BYTES / (tokens * x_unit_bytes) * UNIT / CHUNK, 1) * CHUNK;
  start_streams(block, stream_rows);
  vec *sums = block->scratch;  // [row of a stream][token]
  memset(sums, 0, (size_t)(stream_rows * tokens) * sizeof *sums);
  band_product p;
  begin_band(&p.weights, block);
  p.tokens = tokens;
  p.k = k;
  p.weights.rows_to_next = 1;
  p.weights.streams = span >= k;
  const int64_t row_pitch = block->weight->row_step * block->weight->row_stride;
  const int64_t ahead = p.weights.streams ? AHEAD_BYTES : row_pitch;
  p.next.pitch = stream_rows * row_pitch;
  p.next.bytes = ffn_format_bytes(block->weight->format, CHUNK);

  for (int64_t begin = 0; begin < k; begin += span)
    for (int64_t row = 0, end = ffn_min(begin + span, k); row < stream_rows; row++)
      for (int64_t column = begin; column < end; column += CHUNK) {
        const ffn_cpu_area area = {row, column, block->rows - row, ffn_min(CHUNK, k - column)};
        move_band(&p.weights, block, area, BAND_VECTORS, stream_rows);
        p.x = (const char *)block->packed_x + column / UNIT * tokens * x_unit_bytes;
        p.units = ffn_ceil_div(area.columns, UNIT);
        p.sums = sums + row * tokens;
        const bool ends_row = column + CHUNK >= end;
        const int64_t next_chunk = ends_row ? begin / CHUNK : column / CHUNK + 1;
        p.next.first = row_of_block(block, row + ends_row) + next_chunk * p.next.bytes + ahead;
        multiply(&p);
      }

  for (int64_t token = 0; token < tokens; token++)
    deliver_streams(sums + token, tokens, stream_rows, block->sums + token * block->sums_stride);
}
