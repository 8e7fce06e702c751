// The warps that empty the ring. OCTETS is the number of tokens in eights.
#pragma once

#include "gpu/device/eight_inputs.cuh"
#include "gpu/device/held_x.cuh"
#include "gpu/device/pipeline.cuh"
#include "gpu/device/single_output.cuh"
#include "gpu/ring/halves.cuh"

constexpr int CONSUMER_THREADS = FFN_RING_CONSUMERS * WARP;
constexpr int TURN = 4 * FFN_CHUNK_ELEMENTS;  // inputs that a warp takes at once: four lanes read a row, a chunk each

// Where a lane's sum i lies among the 16 weight rows and 8 tokens of an mma.
DEVICE int fragment_row(int lane, int i) { return i / 2 * 8 + lane / 4; }
DEVICE int fragment_token(int lane, int i) { return lane % 4 * 2 + i % 2; }

DEVICE int own_input(int lane) { return lane % 4 * FFN_CHUNK_ELEMENTS; }

// Where a stage has its first input of each operand.
struct ring_stage {
  uint32_t weights, x;
};

// From there to where a lane reads its first eight. Rows and tokens that do not exist repeat the last that does, or are
// stale; their sums are dropped.
template <int OCTETS>
struct lane_offsets {
  uint32_t x[OCTETS];
  uint32_t weights[2][2];  // [half][eight rows]

  __device__ lane_offsets(const ffn_ring_plan &plan, int lane) {
    UNROLL
    for (int i = 0; i < OCTETS; i++)
      x[i] = min(8 * i + lane / 4, plan.tokens - 1) * plan.x_pitch + own_input(lane) * plan.x_bytes;
  }

  __device__ void move_to(const ring_tile &tile, const ffn_ring_plan &plan, int lane) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      UNROLL
      for (int i = 0; i < 2; i++)
        weights[half][i] = in_row(plan, min(half * tile.half_width + 8 * i + lane / 4, tile.rows - 1), lane);
    }
  }

  DEVICE uint32_t in_row(const ffn_ring_plan &plan, int row, int lane) {
    return row * plan.pitch + own_input(lane) * plan.weight_bytes;
  }
};

// The turn that starts `input` into the stage.
template <ffn_dtype X, ffn_dtype WEIGHTS, int OCTETS>
DEVICE void multiply_turn(float (&sums)[2][OCTETS][4], const lane_offsets<OCTETS> &offsets, int halves,
                          ring_stage stage, int input, bool exists) {
  eight_inputs<X> x[OCTETS];
  UNROLL
  for (int i = 0; i < OCTETS; i++) x[i].load(stage.x + offsets.x[i], input, exists);
  UNROLL
  for (int half = 0; half < 2; half++) {
    if (half == halves) break;
    eight_inputs<WEIGHTS> weights[2];
    UNROLL
    for (int i = 0; i < 2; i++) weights[i].load(stage.weights + offsets.weights[half][i], input, exists);
    UNROLL
    for (int i = 0; i < 2 * OCTETS; i++) multiply_step(sums[half][i / 2], weights, x[i / 2], i % 2 * 2);
  }
}

// The warp's turns in a stage of `length` inputs.
template <ffn_dtype DTYPE, int OCTETS>
DEVICE void multiply_stage(const ffn_product &p, float (&sums)[2][OCTETS][4], const lane_offsets<OCTETS> &offsets,
                           int halves, ring_stage stage, int length, int warp) {
  int input = TURN * warp;
  const auto exists = [&] { return input + own_input(threadIdx.x % WARP) < length; };
  if constexpr (DTYPE == FFN_FLOAT32) {
    with_plane_types(p, [&](auto x, auto weights) INLINED {
      ROLLED
      for (; input < length; input += TURN * FFN_RING_CONSUMERS)
        multiply_turn<decltype(x)::value, decltype(weights)::value>(sums, offsets, halves, stage, input, exists());
    });
  } else {
#pragma unroll 2
    for (; input + TURN <= length; input += TURN * FFN_RING_CONSUMERS)
      multiply_turn<DTYPE, DTYPE>(sums, offsets, halves, stage, input, true);
    if (input < length) multiply_turn<DTYPE, DTYPE>(sums, offsets, halves, stage, input, exists());
  }
}

// Leaves a warp's sums in shared memory, as partial[warp][token][row of a half], with both halves side by side.
template <int OCTETS>
DEVICE void park_sums(const float (&sums)[2][OCTETS][4], const ring_tile &tile, const ffn_ring_plan &plan,
                      float2 *partial, int warp) {
  const int lane = threadIdx.x % WARP;
  partial += warp * plan.warp_partials;
  UNROLL
  for (int octet = 0; octet < OCTETS; octet++) {
    UNROLL
    for (int i = 0; i < 4; i++) {
      const int token = 8 * octet + fragment_token(lane, i), row = fragment_row(lane, i);
      if (token < tile.tokens.count && row < tile.half_width)
        partial[token * plan.token_partials + row] = {sums[0][octet][i], sums[1][octet][i]};
    }
  }
}

// Of the gate and of any up. A lone weight has its outputs from FFN_RING_HALF on in the second half.
DEVICE float2 add_warps(const ffn_ring_plan &plan, const float2 *partial, int token, int output) {
  partial += token * plan.token_partials + output % FFN_RING_HALF;
  float2 total = {};
  UNROLL
  for (int warp = 0; warp < FFN_RING_CONSUMERS; warp++) {
    const float2 own = partial[warp * plan.warp_partials];
    total.x += own.x;
    total.y += own.y;
  }
  const float factor = deferred_factor(plan.held, token);
  return {(output < FFN_RING_HALF ? total.x : total.y) * factor, total.y * factor};
}

// A thread takes one output of one token at a time. Calls visit(token, output).
template <int OCTETS, class Visit>
DEVICE void for_each_own_output(const ring_tile &tile, Visit visit) {
  const int shift = OCTETS == 1 || tile.width > FFN_RING_HALF ? 5 : 4, output = threadIdx.x & (1 << shift) - 1;
  static_assert(FFN_RING_HALF == 1 << 4);
  ROLLED
  for (int token = threadIdx.x >> shift; token < tile.tokens.count && output < tile.width;
       token += CONSUMER_THREADS >> shift) {
    visit(token, output);
    if (OCTETS == 1) return;
  }
}

template <ffn_dtype DTYPE, int OCTETS, class Loader, class Schedule>
DEVICE void consume(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, pipeline ring, char *shared,
                    int warp) {
  float2 *partial = (float2 *)(shared + FFN_RING_BARRIER_BYTES);
  const int lane = threadIdx.x % WARP, k = tiles.inputs();
  int refills = plan.refills;
  lane_offsets<OCTETS> offsets(plan, lane);
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const ring_tile tile = tiles.at(index, round);
    if (tile.tokens.count == 0) continue;
    single_output<DTYPE> result(p, OCTETS == 1 && plan.is_plain);  // two octets leave it no registers
    if (OCTETS == 1 || ffn_has_addend(&p))
      for_each_own_output<OCTETS>(
          tile, [&](int token, int output) { result.prepare(tile.tokens, token, (uint32_t)tile.column + output); });
    const int halves = tile.rows > tile.half_width ? 2 : 1;
    offsets.move_to(tile, plan, lane);

    float sums[2][OCTETS][4] = {};
    for (int input = 0; input < k; input += plan.segment, ring.advance()) {
      const uint32_t weights = shared_address(shared) + plan.ring_offset + ring.stage * plan.stage_bytes;
      const uint32_t whole_x = shared_address(shared) + plan.whole_x_offset + input * plan.x_bytes;
      const ring_stage stage = {weights, tiles.has_whole_x() ? whole_x : weights + plan.x_offset};
      const int length = min(plan.segment, k - input);
      ring.wait_until_full();
      multiply_stage<DTYPE>(p, sums, offsets, halves, stage, length, warp);
      // Nobody waits for a stage that will not be filled again, so its fence and its release are spared.
      if (!Schedule::GROUPED && refills-- <= 0) continue;
      Loader::finish_reading();
      __syncwarp();
      if (lane == 0) barrier_arrive(ring.empty());
    }

    if (round > 0) sync_some_threads(CONSUMER_THREADS);  // the previous tile's sums have been read
    park_sums(sums, tile, plan, partial, warp);
    sync_some_threads(CONSUMER_THREADS);
    for_each_own_output<OCTETS>(tile, [&](int token, int output) INLINED {
      float2 total = add_warps(plan, partial, token, output);
      if constexpr (Schedule::MAY_HALVE)
        if (plan.is_halved && !ring_inbox(plan, shared).combine(token, output, total.x)) return;
      result.finish(tile.tokens, token, (uint32_t)tile.column + output, total);
    });
  }
}
