// Up to 16 tokens against 16-bit weights whose rows are dense. Bound by reading the weights.
//
// One block per multiprocessor works through tiles of up to 32 weight rows. A stage of its ring holds a long segment
// of each row, which is what memory serves fastest, and the same segment of each token. Weights and x have separate
// producers, so constant weights fill the ring while the previous kernel still computes x.
//
// The weights are the 16-row side of mma.sync. Consumer warps take turns along k, 32 inputs at a time, and at the end
// of a tile their sums are added in order of warp.
//
// Each lane reads 8 neighbouring inputs at once, which is not the order of mma's fragments. That only permutes k, and
// in the same way for both operands.
//
// `Loader` brings the rows: see ring_sm80.cu and ring_sm90.cu.
#pragma once

#include "gpu/epilogue.cuh"
#include "gpu/kernels/ring.h"
#include "gpu/pipeline.cuh"

constexpr int CONSUMER_THREADS = FFN_RING_CONSUMERS * WARP;

struct ring_tile {
  int64_t column;
  int width;       // output columns
  int half_width;  // weight rows in the first half
  int rows;        // in both

  __device__ ring_tile(const ffn_product &p, const ffn_ring_plan &plan, int index)
      : column((int64_t)index * plan.narrow_width + min(index, plan.wide_tiles)),
        width(plan.narrow_width + (index < plan.wide_tiles)),
        half_width(min(width, FFN_RING_HALF)),
        rows(width * ffn_weight_count(&p)) {}
};

// Calls visit(own_row, rows, bytes) for each of the block's stages until it returns false. Lane i learns where row i's
// segment starts.
template <class Visit>
DEVICE void for_each_stage(const ffn_product &p, const ffn_ring_plan &plan, bool of_x, Visit visit) {
  const int lane = threadIdx.x % WARP, k = (int)p.k;
  for (int index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
    const ring_tile tile(p, plan, index);
    const int half = lane >= tile.half_width;
    const int64_t row = first_row_of_half(p, half, tile.column, tile.half_width) + lane - half * tile.half_width;
    const uint16_t *own_row = (const uint16_t *)(of_x ? address_in(FFN_FLOAT16, p.x, lane, 0)
                                                      : address_in(FFN_FLOAT16, weight_of_half(p, half), row, 0));
    for (int input = 0; input < k; input += plan.segment)
      if (!visit((const char *)(own_row + input), of_x ? (int)p.m : tile.rows, 2 * min(plan.segment, k - input)))
        return;
  }
}

template <class Loader>
DEVICE void produce(const ffn_product &p, const ffn_ring_plan &plan, pipeline ring, uint32_t stages, int warp,
                    bool loads_x) {
  if (loads_x) stages += plan.x_offset;
  for_each_stage(p, plan, loads_x, [&](const char *own_row, int rows, int bytes) {
    ring.wait_until_empty();
    Loader::load(warp, stages + ring.stage * plan.stage_bytes, plan.pitch, own_row, rows, bytes, ring.full(), !loads_x);
    ring.advance();
    return true;
  });
  Loader::finish_loading();
}

// Keeps memory busy while the previous kernel ends, with the first weights that cannot be loaded yet. It is safe for
// weights that are still being written, too, because writes go through the same L2 cache.
template <class Loader>
DEVICE void prefetch(const ffn_product &p, const ffn_ring_plan &plan, int warp) {
  int loadable = p.constant_weights ? plan.stages : 0, left = plan.prefetch_bytes;
  for_each_stage(p, plan, false, [&](const char *own_row, int rows, int bytes) {
    if (loadable-- > 0) return true;
    const int lane = threadIdx.x % WARP;
    if (lane < rows && lane % FFN_RING_CONSUMERS == warp) Loader::prefetch(own_row, min(bytes, left));
    return (left -= bytes) > 0;
  });
}

template <ffn_dtype DTYPE, int OCTETS, class Loader>
DEVICE void consume(const ffn_product &p, const ffn_ring_plan &plan, pipeline ring, uint32_t stages, float *partial,
                    int warp) {
  const int lane = threadIdx.x % WARP, k = (int)p.k, tokens = (int)p.m;
  // Rows and tokens that do not exist repeat the last that does; their sums are dropped.
  const int own_input = lane % 4 * 8;
  uint32_t x_offset[OCTETS];
  UNROLL
  for (int i = 0; i < OCTETS; i++)
    x_offset[i] = plan.x_offset + min(8 * i + lane / 4, tokens - 1) * plan.pitch + 2 * own_input;

  for (int index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
    const ring_tile tile(p, plan, index);
    const int halves = tile.rows > tile.half_width ? 2 : 1;
    uint32_t weight_offset[4];
    UNROLL
    for (int i = 0; i < 4; i++)
      weight_offset[i] =
          min(i / 2 * tile.half_width + i % 2 * 8 + lane / 4, tile.rows - 1) * plan.pitch + 2 * own_input;

    float sums[2][OCTETS][4] = {};
    for (int input = 0; input < k; input += plan.segment, ring.advance()) {
      const uint32_t stage = stages + ring.stage * plan.stage_bytes;
      const int length = min(plan.segment, k - input);
      const auto multiply = [&](int step, bool exists) {
        const auto load = [&](uint32_t offset) { return exists ? load_shared(stage + offset + 2 * step) : uint4{}; };
        uint4 x[OCTETS];
        UNROLL
        for (int i = 0; i < OCTETS; i++) x[i] = load(x_offset[i]);
        UNROLL
        for (int h = 0; h < 2; h++) {
          if (h == halves) break;
          const uint4 low = load(weight_offset[2 * h]), high = load(weight_offset[2 * h + 1]);
          UNROLL
          for (int i = 0; i < OCTETS; i++) {
            multiply_16x8<DTYPE>(sums[h][i], {low.x, high.x, low.y, high.y}, x[i].x, x[i].y);
            multiply_16x8<DTYPE>(sums[h][i], {low.z, high.z, low.w, high.w}, x[i].z, x[i].w);
          }
        }
      };
      ring.wait_until_full();
      int step = 32 * warp;
#pragma unroll 2
      for (; step + 32 <= length; step += 32 * FFN_RING_CONSUMERS) multiply(step, true);
      if (step < length) multiply(step, step + own_input < length);
      Loader::finish_reading();
      __syncwarp();
      if (lane == 0) barrier_arrive(ring.empty());
    }

    if (index != blockIdx.x) sync_some_threads(CONSUMER_THREADS);  // the previous tile's sums have been read
    UNROLL
    for (int i = 0; i < 2 * OCTETS * 4; i++) {
      const int h = i / (4 * OCTETS), octet = i / 4 % OCTETS, token = octet * 8 + lane % 4 * 2 + i % 2;
      const int row = h * FFN_RING_HALF + i / 2 % 2 * 8 + lane / 4;
      if (token < tokens) partial[(warp * tokens + token) * FFN_RING_PARTIAL_PITCH + row] = sums[h][octet][i % 4];
    }
    sync_some_threads(CONSUMER_THREADS);

    const int span = tile.width > FFN_RING_HALF ? 2 * FFN_RING_HALF : FFN_RING_HALF, output = threadIdx.x & (span - 1);
    for (int token = threadIdx.x / span; token < tokens && output < tile.width; token += CONSUMER_THREADS / span) {
      float sum = 0, up = 0;
      UNROLL
      for (int w = 0; w < FFN_RING_CONSUMERS; w++) {
        const float *row = partial + (w * tokens + token) * FFN_RING_PARTIAL_PITCH + output;
        sum += row[0];
        if (p.gated) up += row[FFN_RING_HALF];
      }
      finish_one(p, token, tile.column + output, sum, up);
    }
  }
}

// OCTETS is the number of tokens in eights.
template <ffn_dtype DTYPE, int OCTETS, class Loader>
static __global__ void __launch_bounds__(FFN_RING_THREADS, 2)
    ring_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_ring_plan plan) {
  extern __shared__ __align__(128) char shared[];
  const pipeline ring = {shared_address(shared), plan.stages};
  const uint32_t stages = shared_address(shared + plan.ring_offset);
  ring.init(Loader::ARRIVALS_PER_WARP * 2 * FFN_RING_LOADERS, FFN_RING_CONSUMERS);
  Loader::publish_barriers();
  __syncthreads();

  const int warp = warp_index(), producer = warp - FFN_RING_CONSUMERS;
  const bool loads_x = producer >= FFN_RING_LOADERS;
  if (producer < 0 && plan.prefetch_bytes) prefetch<Loader>(p, plan, warp);
  let_next_kernel_start(p.constant_weights);
  if (producer < 0 || loads_x) wait_for_earlier_kernels();
  if (producer < 0)
    consume<DTYPE, OCTETS, Loader>(p, plan, ring, stages, (float *)(shared + FFN_RING_BARRIER_BYTES), warp);
  else
    produce<Loader>(p, plan, ring, stages, producer % FFN_RING_LOADERS, loads_x);
}

template <class Loader>
static const void *ring_instance(ffn_dtype dtype, int64_t tokens) {
  if (dtype == FFN_BFLOAT16)
    return (const void *)(tokens <= 8 ? ring_kernel<FFN_BFLOAT16, 1, Loader> : ring_kernel<FFN_BFLOAT16, 2, Loader>);
  return (const void *)(tokens <= 8 ? ring_kernel<FFN_FLOAT16, 1, Loader> : ring_kernel<FFN_FLOAT16, 2, Loader>);
}
