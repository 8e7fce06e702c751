// The wgmma kernel's shared memory, and the producers that fill its ring.
#pragma once

#include "gpu/device/pipeline.cuh"
#include "gpu/device/ptx_wgmma.cuh"
#include "gpu/device/swizzle.cuh"
#include "gpu/wgmma/schedule.cuh"

constexpr int SQUARE_BYTES = 64 * LINE_BYTES;

// Shared memory is the ring, each stage x and then weights; any ring of quantised weights; the warps' staging; the
// barriers; and the group table.
struct wgmma_memory {
  char *base;
  const ffn_wgmma_plan &plan;

  __device__ uint32_t x(int stage) const { return shared_address(base) + stage * plan.stage_bytes; }
  __device__ uint32_t weights(int stage) const { return x(stage) + plan.body.tile_tokens * LINE_BYTES; }
  __device__ char *weights_ring() const { return base + plan.stages * plan.stage_bytes; }
  __device__ char *staging() const { return weights_ring() + plan.weights_ring_bytes; }
  __device__ char *barriers() const { return staging() + plan.staging_bytes; }
  __device__ ffn_group_table &table() const { return *(ffn_group_table *)(barriers() + FFN_WGMMA_BARRIER_BYTES); }
};

// What the copy engine brings of one operand of a tile, in every stage. It has one part or, for gate and up, two. A
// part is one box, or squares of 64 if it is transposed.
struct box_run {
  const ffn_operand_maps *maps;  // one for each part
  int parts, part_rows;
  int first_row, rows;  // of each part
  int32_t expert;
  bool transposed, evict_first;
  uint32_t target;  // in the first stage

  __device__ int box_rows() const { return transposed ? 64 : rows; }
  __device__ const CUtensorMap *map_of(int part) const {
    return transposed || rows == part_rows ? &maps[part].whole : &maps[part].last;
  }
  __device__ int bytes() const { return parts * rows * LINE_BYTES; }
};

// Rows that do not exist are left out, because the copy engine is slow at supplying zeros; their sums are dropped
// anyway.
DEVICE int rows_to_load(int existing, bool transposed) { return transposed ? (existing + 63) / 64 * 64 : existing; }

DEVICE box_run x_boxes(const wgmma_memory &memory, const wgmma_schedule<false> &tiles) {
  const ffn_wgmma_plan &plan = memory.plan;
  box_run run = {tiles.in_tail ? &plan.tail_x : &plan.x};
  run.parts = 1;
  run.part_rows = (tiles.in_tail ? plan.tail : plan.body).tile_tokens;
  run.transposed = plan.layout.x_transposed;
  run.first_row = (int)tiles.tokens.first;
  run.rows = rows_to_load(tiles.tokens.count, run.transposed);
  run.target = memory.x(0);
  return run;
}

template <bool GROUPED>
DEVICE box_run weight_boxes(const ffn_product &p, const wgmma_memory &memory, const wgmma_schedule<GROUPED> &tiles) {
  const ffn_wgmma_plan &plan = memory.plan;
  const int rows_per_output = plan.layout.interleaved ? 2 : 1;
  box_run run = {plan.weight};
  run.parts = p.paired && !plan.layout.interleaved ? 2 : 1;
  run.part_rows = plan.tile_outputs * rows_per_output;
  run.transposed = plan.layout.weight_transposed;
  run.first_row = rows_per_output * tiles.column;
  run.rows = rows_to_load(min(rows_per_output * (int)p.n - run.first_row, run.part_rows), run.transposed);
  run.expert = tiles.tokens.expert;
  run.evict_first = plan.evicts_weights_first;
  run.target = memory.weights(0);
  return run;
}

// Asks for one stage's boxes. `sharers` is the mask of a pair that shares them, or 0. Its two members alternate.
DEVICE void issue(const box_run &run, int step, uint32_t stage_offset, uint32_t full, uint16_t sharers, int member) {
  int box = step + member;
  ROLLED
  for (int part = 0; part < run.parts; part++) {
    ROLLED
    for (int offset = 0; offset < run.rows; offset += run.box_rows(), box++) {
      const int row = run.first_row + offset, input = step * FFN_TILE_DEPTH;
      const int3 corner = {run.transposed ? row : input, run.transposed ? input : row, run.expert};
      const uint32_t target = run.target + stage_offset + (part * run.part_rows + offset) * LINE_BYTES;
      if (!sharers || box % 2) load_box(target, run.map_of(part), corner, full, sharers, run.evict_first);
    }
  }
}

// Brings boxes_of(tiles) for each tile. One thread cannot issue narrow stages as fast as they are used, so in a dense
// product two alternate.
template <bool GROUPED, class BoxesOf>
DEVICE void load_boxes(const wgmma_memory &memory, pipeline ring, wgmma_schedule<GROUPED> tiles, bool owns_stage,
                       uint16_t sharers, bool must_wait, BoxesOf boxes_of) {
  const auto advance = [&] {
    ring.advance();
    owns_stage = GROUPED || !owns_stage;
  };
  while (tiles.next()) {
    const box_run run = boxes_of(tiles);
    if (must_wait) wait_for_earlier_kernels();  // only now, since finding the first boxes takes a while
    for (int step = tiles.first_step; step < tiles.end_step; step++, advance()) {
      if (!owns_stage) continue;
      ring.wait_until_empty();
      barrier_arrive_expecting(ring.full(), run.bytes());
      issue(run, step, ring.stage * memory.plan.stage_bytes, ring.full(), sharers, tiles.member);
    }
  }
  // The block must outlive the other one's last releases of its stages.
  ROLLED
  for (int i = 0; sharers && i < ring.stages; i++, advance())
    if (owns_stage) ring.wait_until_empty();
}

// A group's tokens lie anywhere, and the copy engine cannot gather. So threads copy 16 bytes each, eight to a row, and
// swizzle them as the engine would.
template <int THREADS, int MOST_TOKENS, class Schedule>
DEVICE void gather_tokens(const ffn_product &p, const wgmma_memory &memory, pipeline ring, Schedule tiles, int thread) {
  constexpr int ROUND = THREADS / 8, ROUNDS = (MOST_TOKENS + ROUND - 1) / ROUND;
  static_assert(2 * ROUND % 8 == 0, "the swizzle repeats every second round");
  const int own_token = thread / 8, own_input = thread % 8 * 8;
  const auto target = [&](int token) { return swizzled_chunk(token, thread % 8); };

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
      sources[i] = address_of_16_bits(ffn_operand{p.x.data, p.x.row_stride, 1}, row, own_input);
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
