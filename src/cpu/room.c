#include "cpu/room.h"

// Few outputs seldom need x packed, and room for many long rows would make the workspace too large to be kept between
// calls.
static int64_t pass_tokens(const ffn_product *product, int64_t n) {
  enum { LONG_ROW = 2048 };
  const bool is_slender = n <= FFN_CPU_MAX_ROWS && product->k > LONG_ROW && !product->groups.experts;
  return is_slender && ffn_common_dtype(product) && !product->norm.is_present ? FFN_CPU_MAX_TOKENS
                                                                              : 4 * FFN_CPU_MAX_TOKENS;
}

// Groups get some to spare for their padding.
static int64_t packed_tokens(const ffn_product *product, int64_t m, int64_t n) {
  const int64_t for_each = !product->groups.experts ? 1 : ffn_has_quantized_weight(product) ? FFN_CPU_LONE_ROOM : 2;
  return ffn_min(ffn_cpu_padded(for_each * m), pass_tokens(product, n));
}

static int64_t moments_bytes(const ffn_product *product) {
  const int64_t rows = product->norm.is_present ? product->m / product->groups.rows_per_x : 0;
  return ffn_round_up(rows * (int64_t)sizeof(ffn_cpu_moments), FFN_WORKSPACE_ALIGNMENT);
}

ffn_cpu_room ffn_cpu_room_for(const ffn_product *product, bool is_swapped) {
  const int64_t m = is_swapped ? product->n : product->m, n = is_swapped ? product->m : product->n;
  const bool is_quantized = ffn_has_quantized_weight(product);
  ffn_cpu_room room = {.moments_bytes = moments_bytes(product), .tokens = packed_tokens(product, m, n)};
  // Swapped gate and up each need a packing of their own, and quantised ones may.
  room.packings = is_swapped || is_quantized ? ffn_weight_count(product) : 1;
  room.token_floats =
      is_quantized ? ffn_ceil_div(product->k, FFN_CPU_UNIT) * FFN_CPU_PACKED_UNIT : ffn_cpu_padded(product->k);
  room.packing_floats = room.tokens * room.token_floats;

  const int64_t block_tokens = ffn_cpu_padded(ffn_min(m, FFN_CPU_MAX_TOKENS));
  const int64_t block_columns = ffn_min(ffn_cpu_padded(n), FFN_CPU_MAX_ROWS) + FFN_CPU_PADDING;
  const int64_t unit_floats = is_quantized ? FFN_CPU_UNIT_BYTES / (int64_t)sizeof(float) : 0;
  room.sums_floats = ffn_max(block_tokens * block_columns, 2 * (int64_t)FFN_CPU_WIDE_SUMS);
  room.units = 2 * room.sums_floats;
  room.scratch = room.units + (FFN_CPU_MOST_UNITS + 1) * unit_floats;
  room.packing_end = room.scratch + FFN_CPU_MAX_ROWS * (FFN_CPU_SCRATCH_ROW + block_tokens) + FFN_CPU_OWN_PACKING;
  room.worker_floats = room.packing_end + FFN_CPU_PADDING;
  return room;
}

int64_t ffn_cpu_room_bytes(const ffn_cpu_room *room, int workers) {
  const int64_t floats = room->packings * room->packing_floats + workers * room->worker_floats;
  return room->moments_bytes + floats * (int64_t)sizeof(float);
}
