// How tensor-core operands lie in shared memory: in lines of 128 bytes, whose chunks are permuted by the line's number
// so that eight lines' same chunk falls in eight different banks. The copy engine writes the same pattern.
#pragma once

#include "gpu/device/layouts.h"
#include "gpu/device/macros.cuh"

constexpr int LINE_BYTES = FFN_TILE_DEPTH * FFN_OPERAND_BYTES, LINE_CHUNKS = LINE_BYTES / FFN_CHUNK_BYTES;

DEVICE uint32_t swizzled_chunk(uint32_t line, uint32_t chunk) {
  return line * LINE_BYTES + (chunk ^ line % LINE_CHUNKS) * FFN_CHUNK_BYTES;
}

// The same for a byte's offset in a box whose rows have 2, 4 or 8 chunks.
DEVICE uint32_t swizzled_in_box(uint32_t offset, int row_chunks) {
  return offset ^ (offset / LINE_BYTES & (row_chunks - 1)) * FFN_CHUNK_BYTES;
}
