// The warps that empty the ring. OCTETS is the number of tokens in eights.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/pipeline.cuh"
#include "gpu/ring/schedule.cuh"

constexpr int CONSUMER_THREADS = FFN_RING_CONSUMERS * WARP;
constexpr int TURN = 4 * FFN_CHUNK_ELEMENTS;  // inputs that a warp takes at once: four lanes read a row, a chunk each

// Where a lane's sum i lies among the 16 weight rows and 8 tokens of an mma.
DEVICE int fragment_row(int lane, int i) { return i / 2 * 8 + lane / 4; }
DEVICE int fragment_token(int lane, int i) { return lane % 4 * 2 + i % 2; }

DEVICE int own_input(int lane) { return lane % 4 * FFN_CHUNK_ELEMENTS; }

// Where in a stage a lane reads its first chunks. Rows and tokens that do not exist repeat the last that does, or are
// stale; their sums are dropped.
template <int OCTETS>
struct lane_offsets {
  uint32_t x[OCTETS];
  uint32_t weights[2][2];  // [half][eight rows]

  __device__ lane_offsets(const ffn_ring_plan &plan, int lane) {
    UNROLL
    for (int i = 0; i < OCTETS; i++) x[i] = plan.x_offset + in_row(plan, min(8 * i + lane / 4, plan.tokens - 1), lane);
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
    return row * plan.pitch + FFN_OPERAND_BYTES * own_input(lane);
  }
};

// The turn that starts `input` into the stage. Unless its chunk `exists`, a lane supplies zeros.
template <ffn_dtype DTYPE, int OCTETS>
DEVICE void multiply_turn(float (&sums)[2][OCTETS][4], const lane_offsets<OCTETS> &offsets, int halves, uint32_t stage,
                          int input, bool exists) {
  const auto load = [&](uint32_t offset) {
    return exists ? load_shared(stage + offset + FFN_OPERAND_BYTES * input) : uint4{};
  };
  uint4 x[OCTETS];
  UNROLL
  for (int i = 0; i < OCTETS; i++) x[i] = load(offsets.x[i]);
  UNROLL
  for (int half = 0; half < 2; half++) {
    if (half == halves) break;
    const uint4 low = load(offsets.weights[half][0]), high = load(offsets.weights[half][1]);
    UNROLL
    for (int i = 0; i < OCTETS; i++) {
      multiply_16x8<DTYPE>(sums[half][i], {low.x, high.x, low.y, high.y}, x[i].x, x[i].y);
      multiply_16x8<DTYPE>(sums[half][i], {low.z, high.z, low.w, high.w}, x[i].z, x[i].w);
    }
  }
}

// The warp's turns in a stage of `length` inputs.
template <ffn_dtype DTYPE, int OCTETS>
DEVICE void multiply_stage(float (&sums)[2][OCTETS][4], const lane_offsets<OCTETS> &offsets, int halves, uint32_t stage,
                           int length, int warp) {
  int input = TURN * warp;
#pragma unroll 2
  for (; input + TURN <= length; input += TURN * FFN_RING_CONSUMERS)
    multiply_turn<DTYPE>(sums, offsets, halves, stage, input, true);
  if (input < length)
    multiply_turn<DTYPE>(sums, offsets, halves, stage, input, input + own_input(threadIdx.x % WARP) < length);
}

// Leaves a warp's sums in shared memory, as partial[warp][token][weight row].
template <int OCTETS>
DEVICE void park_sums(const float (&sums)[2][OCTETS][4], int tokens, float *partial, int warp) {
  const int lane = threadIdx.x % WARP;
  UNROLL
  for (int half = 0; half < 2; half++) {
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      UNROLL
      for (int i = 0; i < 4; i++) {
        const int token = 8 * octet + fragment_token(lane, i), row = half * FFN_RING_HALF + fragment_row(lane, i);
        if (token < tokens) partial[(warp * tokens + token) * FFN_RING_PARTIAL_PITCH + row] = sums[half][octet][i];
      }
    }
  }
}

// A thread takes one output of one token at a time.
DEVICE void add_warps_and_finish(const ffn_product &p, const ring_tile &tile, const float *partial) {
  const int tokens = tile.tokens.count;
  const int span = tile.width > FFN_RING_HALF ? 2 * FFN_RING_HALF : FFN_RING_HALF, output = threadIdx.x & (span - 1);
  for (int token = threadIdx.x / span; token < tokens && output < tile.width; token += CONSUMER_THREADS / span) {
    float sum = 0, up = 0;
    UNROLL
    for (int warp = 0; warp < FFN_RING_CONSUMERS; warp++) {
      const float *row = partial + (warp * tokens + token) * FFN_RING_PARTIAL_PITCH + output;
      sum += row[0];
      if (p.paired) up += row[FFN_RING_HALF];
    }
    finish_one(p, tile.tokens, token, tile.column + output, sum, up);
  }
}

template <ffn_dtype DTYPE, int OCTETS, class Loader, class Schedule>
DEVICE void consume(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, pipeline ring,
                    uint32_t stages, float *partial, int warp) {
  const int lane = threadIdx.x % WARP, k = (int)p.k;
  lane_offsets<OCTETS> offsets(plan, lane);
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const ring_tile tile = tiles.at(index, round);
    const int halves = tile.rows > tile.half_width ? 2 : 1;
    offsets.move_to(tile, plan, lane);

    float sums[2][OCTETS][4] = {};
    for (int input = 0; input < k; input += plan.segment, ring.advance()) {
      const uint32_t stage = stages + ring.stage * plan.stage_bytes;
      const int length = min(plan.segment, k - input);
      ring.wait_until_full();
      multiply_stage<DTYPE>(sums, offsets, halves, stage, length, warp);
      Loader::finish_reading();
      __syncwarp();
      if (lane == 0) barrier_arrive(ring.empty());
    }

    if (round > 0) sync_some_threads(CONSUMER_THREADS);  // the previous tile's sums have been read
    park_sums(sums, tile.tokens.count, partial, warp);
    sync_some_threads(CONSUMER_THREADS);
    add_warps_and_finish(p, tile, partial);
  }
}
