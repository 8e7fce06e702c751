// The FP8 kernel's producers of x and of the scales. Its weights come as the wgmma kernel's do.
#pragma once

#include "core/decode.h"
#include "gpu/device/epilogue.cuh"
#include "gpu/fp8/parameters.h"
#include "gpu/fp8/runs.cuh"
#include "gpu/wgmma/loads.cuh"

constexpr int FP8_GATHER_THREADS = 2 * WARP;

DEVICE ffn_fp8_factors *factors_of(const wgmma_memory &memory, int stage) {
  return (ffn_fp8_factors *)memory.staging() + stage;
}

// Called by one thread.
DEVICE void load_x(const ffn_product &p, const wgmma_memory &memory, pipeline ring, wgmma_schedule<false> tiles) {
  while (tiles.next()) {
    const box_run run = x_boxes(memory, tiles);
    const int scale_bytes = units_in(tiles.tokens.count, 4) * sizeof(float4);
    wait_for_earlier_kernels();
    for (int step = tiles.first_step; step < tiles.end_step; step++, ring.advance()) {
      ring.wait_until_empty();
      barrier_arrive_expecting(ring.full(), run.bytes() + scale_bytes);
      if (scale_bytes == 0) continue;
      issue(run, step, ring.stage * memory.plan.stage_bytes, ring.full(), 0, 0);
      load_bulk(shared_address(factors_of(memory, ring.stage)->x), scale_of_run(p.narrow_x, tiles.tokens.first, step),
                scale_bytes, ring.full(), false);
    }
  }
  wait_for_earlier_kernels();  // even with no tile, or this kernel could end before them
}

// As gather_tokens, but each thread also copies the scales of the two rows that it has looked up.
DEVICE void gather_x(const ffn_product &p, const wgmma_memory &memory, pipeline ring, wgmma_schedule<true> tiles,
                     int thread) {
  constexpr int ROUND = FP8_GATHER_THREADS / LINE_CHUNKS, ROUNDS = FFN_FP8_MAX_TOKENS / ROUND;
  const int own_token = thread / LINE_CHUNKS, own_chunk = thread % LINE_CHUNKS;
  const auto looked_up_token = [&](int i) { return (LINE_CHUNKS * i + own_chunk) * ROUND + own_token; };
  uint32_t next_rows[ROUNDS / LINE_CHUNKS];
  const auto look_ahead = [&] {
    if (!tiles.next()) return false;
    UNROLL
    for (int i = 0; i < FFN_COUNT(next_rows); i++)
      next_rows[i] = looked_up_token(i) < tiles.tokens.count ? (uint32_t)tiles.tokens.out_row(looked_up_token(i)) : 0;
    return true;
  };

  for (bool more = look_ahead(); more;) {
    const int rounds = __shfl_sync(~0U, units_in(tiles.tokens.count, ROUND), 0);
    uint32_t rows[FFN_COUNT(next_rows)], sources[ROUNDS];  // the second counts lines
    UNROLL
    for (int i = 0; i < FFN_COUNT(rows); i++) rows[i] = next_rows[i] / (uint32_t)p.groups.rows_per_x;
    UNROLL
    for (int i = 0; i < ROUNDS; i++)
      sources[i] = __shfl_sync(~0U, rows[i / LINE_CHUNKS] * tiles.end_step, i % LINE_CHUNKS, LINE_CHUNKS);
    more = look_ahead();

    ROLLED
    for (int step = 0; step < tiles.end_step; step++, ring.advance()) {
      const char *first_row = computed_once((char *)p.narrow_x.codes + step * LINE_BYTES + own_chunk * FFN_CHUNK_BYTES);
      const uint32_t target = memory.x(ring.stage) + swizzled_chunk(own_token, own_chunk);
      ring.wait_until_empty();
      UNROLL
      for (int i = 0; i < ROUNDS; i++)
        if (i < rounds)
          copy_async(target + i * ROUND * LINE_BYTES, first_row + (uint64_t)sources[i] * LINE_BYTES, FFN_CHUNK_BYTES);
      UNROLL
      for (int i = 0; i < FFN_COUNT(rows); i++)
        if (i * LINE_CHUNKS < rounds)
          copy_word_async(shared_address(&factors_of(memory, ring.stage)->x[looked_up_token(i)]),
                          scale_of_run(p.narrow_x, rows[i], step));
      barrier_arrive_after_copies(ring.full());
    }
  }
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}

// Scales and biases are asked for as bits, and widened only when they are wanted, so that no load waits for another.
// Value i is element index_of(i) of an array.
template <int COUNT, class IndexOf>
DEVICE void request_bits(uint32_t (&bits)[COUNT], ffn_dtype dtype, const void *array, IndexOf index_of) {
  const auto request = [&](const auto *elements) {
    UNROLL
    for (int i = 0; i < COUNT; i++) bits[i] = elements[index_of(i)];
  };
  if (dtype == FFN_FLOAT32)
    request((const uint32_t *)array);
  else if (dtype == FFN_E8M0)
    request((const uint8_t *)array);
  else
    request((const uint16_t *)array);
}

DEVICE float widen_bits(ffn_dtype dtype, uint32_t bits) {
  if (dtype == FFN_E8M0) return bits == 255 ? NAN : 2 * ffn_half_of_e8m0(bits);
  return dtype == FFN_FLOAT32 ? __uint_as_float(bits) : widen(dtype, bits);
}

// Called by one warp, with eight lanes for each quarter of a tile. They have eight of its columns each, and take the
// steps in turn, asking for a step's scale a round ahead.
template <bool GROUPED>
DEVICE void load_factors(const ffn_product &p, const ffn_fp8_plan &plan, const wgmma_memory &memory, pipeline ring,
                         wgmma_schedule<GROUPED> tiles) {
  constexpr int LANES = WARP * FFN_FP8_QUARTER / FFN_FP8_WIDTH, OWN_COLUMNS = FFN_FP8_QUARTER / LANES;
  const int quarter = threadIdx.x % WARP / LANES, own_turn = threadIdx.x % LANES, which = p.paired ? quarter / 2 : 0;
  const ffn_weight_view &w = p.weight[which];
  const ffn_addend &bias = p.bias[which];
  const ffn_fp8_scaling &scaling = plan.scaling[which];
  while (tiles.next()) {
    const int first_row = tiles.column + (quarter - 2 * which) * FFN_FP8_QUARTER;
    const auto row_of = [&](int i) { return min(first_row + own_turn + i * LANES, (int)p.n - 1); };
    const uint32_t block = (uint32_t)ffn_stored_row(&w, row_of(0)) / scaling.block_rows;
    const void *scales = ffn_array_element(&w.scales, tiles.tokens.expert, scaling.by_row ? w.first_row : block, 0);

    uint32_t step_bits[1] = {}, scale_bits[OWN_COLUMNS] = {}, bias_bits[OWN_COLUMNS] = {};
    const auto request_round = [&](int step) {
      const uint32_t group = min(step + own_turn, tiles.end_step - 1) / scaling.block_steps;
      request_bits(step_bits, w.scales.dtype, scales, [&](int) { return group * w.scales.column_stride; });
    };
    request_round(tiles.first_step);
    if (scaling.by_row)
      request_bits(scale_bits, w.scales.dtype, scales, [&](int i) { return row_of(i) * scaling.row_stride; });
    if (bias.data && tiles.split == 0)
      request_bits(bias_bits, bias.dtype, ffn_element(bias.data, bias.dtype, tiles.tokens.expert * bias.row_stride),
                   [&](int i) { return row_of(i) * bias.column_stride; });

    float scale = 0;
    ROLLED
    for (int step = tiles.first_step;; step++, ring.advance()) {
      const int turn = (step - tiles.first_step) % LANES;
      ring.wait_until_empty();
      if (turn == 0) scale = scaling.by_row ? 1 : widen_bits(w.scales.dtype, step_bits[0]);
      if (turn == own_turn) factors_of(memory, ring.stage)->weights[quarter] = scale;
      if (step + 1 == tiles.end_step) break;
      barrier_arrive(ring.full());
      if (turn == 0 && step + LANES < tiles.end_step) request_round(step + LANES);
    }
    UNROLL
    for (int i = 0; i < OWN_COLUMNS && plan.has_columns; i++)
      factors_of(memory, ring.stage)->columns[quarter * FFN_FP8_QUARTER + own_turn + i * LANES] = {
          p.alpha * (scaling.by_row ? widen_bits(w.scales.dtype, scale_bits[i]) : 1),
          widen_bits(bias.dtype, bias_bits[i])};
    barrier_arrive(ring.full());
    ring.advance();
  }
}
