// The wgmma kernel's shared memory, and the producers that fill its ring.
#pragma once

#include "gpu/kernels/wgmma_schedule.cuh"
#include "gpu/pipeline.cuh"
#include "gpu/ptx_wgmma.cuh"

constexpr int LINE_BYTES = 2 * FFN_TILE_DEPTH, SQUARE_BYTES = 64 * LINE_BYTES;
constexpr int GATHER_THREADS = 3 * WARP;

// Shared memory is the ring, each stage x and then weights; the warps' staging; the barriers; and the group table.
struct wgmma_memory {
  char *base;
  const ffn_wgmma_plan &plan;

  __device__ uint32_t x(int stage) const { return shared_address(base) + stage * plan.stage_bytes; }
  __device__ uint32_t weights(int stage) const { return x(stage) + plan.body.tile_tokens * LINE_BYTES; }
  __device__ char *staging() const { return base + plan.stages * plan.stage_bytes; }
  __device__ char *barriers() const { return staging() + plan.staging_bytes; }
  __device__ ffn_group_table &table() const { return *(ffn_group_table *)(barriers() + FFN_WGMMA_BARRIER_BYTES); }
};

// Brings one operand, in one part or, for gate and up, two. A part is one box, or squares of 64 if it is transposed.
// Rows that do not exist are left out, because the copy engine is slow at supplying zeros; their sums are dropped
// anyway.
//
// Where a pair shares the weights, its two blocks take turns at the boxes. One thread cannot issue narrow stages as
// fast as they are used, so in a dense product two take turns at the stages.
template <bool LOADS_X, bool GROUPED>
DEVICE void load_boxes(const ffn_product &p, const ffn_wgmma_plan &plan, const wgmma_memory &memory, pipeline ring,
                       wgmma_schedule<GROUPED> tiles, bool has_turn) {
  const bool transposed = LOADS_X ? plan.layout.x_transposed : plan.layout.weight_transposed;
  const bool shared = !LOADS_X && plan.pair == 2;
  const int parts = !LOADS_X && p.gated && !plan.layout.interleaved ? 2 : 1;
  const int rows_per_output = plan.layout.interleaved ? 2 : 1;
  const uint16_t blocks = shared ? 3 << tiles.pair_rank() : 0;

  while (tiles.next()) {
    const int part_rows =
        LOADS_X ? (tiles.in_tail ? plan.tail : plan.body).tile_tokens : plan.tile_outputs * rows_per_output;
    const int first_row = LOADS_X ? (int)tiles.tokens.first : rows_per_output * tiles.column;
    const int existing = LOADS_X ? tiles.tokens.count : min(rows_per_output * (int)p.n - first_row, part_rows);
    const int rows = transposed ? (existing + 63) / 64 * 64 : existing, box_rows = transposed ? 64 : rows;
    const ffn_operand_maps *maps = !LOADS_X ? plan.weight : tiles.in_tail ? &plan.tail_x : &plan.x;

    for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance(), has_turn = GROUPED || !has_turn) {
      if (!has_turn) continue;
      ring.wait_until_empty();
      barrier_arrive_expecting(ring.full(), parts * rows * LINE_BYTES);
      int turn = step + tiles.member;
      ROLLED
      for (int part = 0; part < parts; part++) {
        ROLLED
        for (int offset = 0; offset < rows; offset += box_rows, turn++) {
          const CUtensorMap *map = transposed || rows == part_rows ? &maps[part].whole : &maps[part].last;
          const int row = first_row + offset, input = step * FFN_TILE_DEPTH;
          const int3 corner = {transposed ? row : input, transposed ? input : row, tiles.tokens.expert};
          const uint32_t target =
              (LOADS_X ? memory.x(ring.stage) : memory.weights(ring.stage)) + (part * part_rows + offset) * LINE_BYTES;
          if (!shared || turn % 2)
            load_box(target, map, corner, ring.full(), blocks, !LOADS_X && plan.evicts_weights_first);
        }
      }
    }
  }
  // The block must outlive the other one's last releases of its stages.
  ROLLED
  for (int i = 0; shared && i < ring.stages; i++, ring.advance(), has_turn = GROUPED || !has_turn)
    if (has_turn) ring.wait_until_empty();
}

// A group's tokens lie anywhere, and the copy engine cannot gather. So threads copy 16 bytes each, eight to a row, and
// swizzle them as the engine would.
DEVICE void gather_tokens(const ffn_product &p, const wgmma_memory &memory, pipeline ring, wgmma_schedule<true> tiles,
                          int thread) {
  constexpr int ROUND = GATHER_THREADS / 8, ROUNDS = (FFN_WGMMA_MAX_GROUP_TOKENS + ROUND - 1) / ROUND;
  static_assert(2 * ROUND % 8 == 0, "the swizzle repeats every second round");
  const int own_token = thread / 8, own_input = thread % 8 * 8;
  const auto target = [&](int token) { return token * LINE_BYTES + (thread % 8 ^ token % 8) * 16; };

  // While weights stream in, a load takes microseconds. So rows are looked up a tile ahead, two by each of the eight
  // threads that share them. Rows beyond the last token are copies of row 0.
  uint32_t rows[(ROUNDS + 7) / 8];
  const auto look_ahead = [&] {
    if (!tiles.next()) return false;
    UNROLL
    for (int i = 0; i < FFN_COUNT(rows); i++) {
      const int token = (8 * i + thread % 8) * ROUND + own_token;
      rows[i] = token < tiles.tokens.count ? (uint32_t)tiles.tokens.out_row(token) : 0;
    }
    return true;
  };

  for (bool more = look_ahead(); more;) {
    const int rounds = __shfl_sync(~0U, (tiles.tokens.count - own_token + ROUND - 1) / ROUND, 0);
    // Whole addresses are kept, because a copy that waits for its address holds up all those behind it.
    const char *sources[ROUNDS];
    UNROLL
    for (int i = 0; i < ROUNDS; i++) {
      const uint32_t row = __shfl_sync(~0U, rows[i / 8] / (uint32_t)p.groups.rows_per_x, i % 8, 8);
      sources[i] = (const char *)address_in(FFN_FLOAT16, {p.x.data, p.x.row_stride, 1}, row, own_input);
    }
    more = look_ahead();

    with_constant<0, ROUNDS>(rounds, [&](auto known) {
      ROLLED
      for (int step = 0; step < tiles.end_step; step++, ring.advance()) {
        const uint32_t targets[2] = {memory.x(ring.stage) + target(own_token),
                                     memory.x(ring.stage) + target(ROUND + own_token)};
        const bool exists = step * FFN_TILE_DEPTH + own_input < (int)p.k;
        ring.wait_until_empty();
        UNROLL
        for (int i = 0; i != known.value; i++)
          copy_or_zero_async(targets[i % 2] + i / 2 * 2 * ROUND * LINE_BYTES, sources[i], exists);
        barrier_arrive_after_copies(ring.full());
        UNROLL
        for (int i = 0; i != known.value; i++) sources[i] = computed_once(sources[i] + LINE_BYTES);
      }
    });
  }
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}
