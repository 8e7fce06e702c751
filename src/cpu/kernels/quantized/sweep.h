// A lone token's way through a block on the chips that stream into the first-level cache, which read memory fastest in
// one sweep. A band is one vector of whole rows, and the next is prefetched in the order in which it lies.
#pragma once

#include "cpu/kernels/quantized/lone_token.h"

// Scales that lie apart come only a chunk at a time.
FFN_INLINE bool has_sweep(ffn_format format) { return LANES == 16 && ffn_row_of(format).scaling < FFN_WITH_SCALES; }

FFN_INLINE bool can_sweep(const ffn_cpu_block *block) {
  enum { LONGEST_K = 16384 };  // which is summed as one chunk
  const ffn_weight_view *weight = block->weight;
  if (!block->streams_to_l1 || !has_sweep(weight->format) || block->k > LONGEST_K) return false;
  return weight->row_step == 1 && weight->row_stride == ffn_format_bytes(weight->format, block->k);
}

FFN_INLINE void sweep_as(ffn_format format, unpacker *unpack, const ffn_cpu_block *block) {
  vec sums;
  band_product p;
  begin_band(&p.weights, block);
  p.weights.streams = true;
  p.x = block->packed_x;
  p.k = block->k;
  p.sums = &sums;
  for (int64_t row = 0; row < block->rows; row += QUADS) {
    move_band(&p.weights, block, (ffn_cpu_area){row, 0, block->rows - row, block->k}, 1, 1);
    sums = vec_zero();
    multiply_lone_token(format, unpack, false, true, &p);
    float lanes[LANES];
    vec_store_floats(lanes, sums);
    for (int64_t q = 0; q < QUADS; q++) block->sums[row + q] = lanes[BAND_VECTORS * q];
  }
}

#define DEFINE_SWEEP(NAME, name, ...)                                                                    \
  FLAT void sweep_##NAME(const ffn_cpu_block *block) {                                                   \
    if (has_sweep(ffn_format_of(FFN_##NAME))) sweep_as(ffn_format_of(FFN_##NAME), unpack_##name, block); \
  }
FFN_UNPACKERS(DEFINE_SWEEP)

static void sweep(const ffn_cpu_block *block) {
#define SWEEP_CASE(NAME, ...) \
  case FFN_FORMAT_##NAME: sweep_##NAME(block); break;
  switch (block->weight->format.code) {
    FFN_UNPACKERS(SWEEP_CASE)
    default: __builtin_unreachable();
  }
}
