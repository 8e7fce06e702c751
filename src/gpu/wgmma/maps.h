// Describes operands to the copy engine.
#pragma once

#include "gpu/runtime/cuda/driver.h"
#include "gpu/wgmma/parameters.h"

// 16-bit matrices of `lines` dense lines.
typedef struct {
  const void *data;
  int64_t length, lines, line_stride, count, stride;
} matrices;

// Boxes are swizzled over their whole width.
static inline bool map_matrices(CUtensorMap *map, matrices m, int box_lines, int box_length) {
  const CUtensorMapSwizzle swizzle = box_length == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_length == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                        : CU_TENSOR_MAP_SWIZZLE_32B;
  // A stage takes 128 bytes of each line. Memory is faster if the next 128 are fetched with them, but the cache is
  // slower if they straddle its lines.
  enum { MOST_CACHED_ELEMENTS = 32 << 20 };
  const bool fetches_ahead = !ffn_straddles_lines(m.line_stride) || m.count * m.lines > MOST_CACHED_ELEMENTS / m.length;
  const CUtensorMapL2promotion promotion =
      fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const cuuint64_t sizes[] = {(cuuint64_t)m.length, (cuuint64_t)m.lines, (cuuint64_t)m.count};
  const cuuint64_t strides[] = {FFN_OPERAND_BYTES * (cuuint64_t)m.line_stride,
                                FFN_OPERAND_BYTES * (cuuint64_t)(m.count > 1 ? m.stride : m.line_stride)};
  return ffn_driver.cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, (void *)m.data, sizes, strides,
                                           (cuuint32_t[]){(cuuint32_t)box_length, (cuuint32_t)box_lines, 1},
                                           (cuuint32_t[]){1, 1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// `m` describes the operand as [rows, k], whichever of the two is dense.
static inline bool map_operand(ffn_operand_maps *maps, matrices m, bool transposed, int64_t column_stride,
                               int tile_rows) {
  if (transposed) {
    const matrices columns = {m.data, m.lines, m.length, column_stride, m.count, m.stride};
    return map_matrices(&maps->whole, columns, FFN_TILE_DEPTH, 64);
  }
  const int rest = (int)(m.lines % tile_rows);
  return (m.lines < tile_rows || map_matrices(&maps->whole, m, tile_rows, FFN_TILE_DEPTH)) &&
         (rest == 0 || map_matrices(&maps->last, m, rest, FFN_TILE_DEPTH));
}
