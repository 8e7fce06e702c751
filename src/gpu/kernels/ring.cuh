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
#include "gpu/next_weights.cuh"
#include "gpu/pipeline.cuh"

constexpr int CONSUMER_THREADS = FFN_RING_CONSUMERS * WARP;

struct ring_tile {
  row_span tokens;
  int64_t column;
  int width;       // output columns
  int half_width;  // weight rows in the first half
  int rows;        // in both

  __device__ ring_tile(const ffn_product &p, const ffn_ring_plan &plan, row_span tokens, int index)
      : tokens(tokens),
        column((int64_t)index * plan.narrow_width + min(index, plan.wide_tiles)),
        width(plan.narrow_width + (index < plan.wide_tiles)),
        half_width(min(width, FFN_RING_HALF)),
        rows(width * ffn_weight_count(&p)) {}
};

// The block's tiles are number blockIdx.x and every gridDim.x-th after it. A larger group is taken plan.tokens at a
// time.
template <bool GROUPED>
struct ring_schedule {
  const ffn_product &p;
  const ffn_ring_plan &plan;
  ffn_ring_groups &groups;
  uint32_t end;

  // Called by every thread. Finding a group's tile takes about as long as multiplying a short one, so the first are
  // found side by side.
  __device__ ring_schedule(const ffn_product &p, const ffn_ring_plan &plan, ffn_ring_groups &groups)
      : p(p), plan(plan), groups(groups), end(plan.tiles) {
    if (GROUPED) {
      if (!p.groups.settled) let_next_kernel_start(false);
      build_group_table(p, plan.tokens, groups.table);
      end *= count_units(groups.table);
      const uint32_t index = blockIdx.x + threadIdx.x * gridDim.x;
      if (threadIdx.x < FFN_COUNT(groups.first_tiles) && index < end) groups.first_tiles[threadIdx.x] = find(index);
    }
    __syncthreads();
  }

  __device__ ffn_ring_group_tile find(uint32_t index) const {
    const group_tile tile = find_group_tile(p, groups.table, plan.tokens, plan.tiles, 16, index);
    const row_span tokens = part_of(tile.group, tile.position.row, plan.tokens);
    return {{tokens.expert, (int32_t)tokens.first, tokens.count}, (int32_t)tile.position.column};
  }

  // `index` is the block's tile number `round`.
  __device__ ring_tile at(uint32_t index, int round) const {
    if (!GROUPED) return {p, plan, {0, plan.tokens}, (int)index};
    const ffn_ring_group_tile tile = round < FFN_COUNT(groups.first_tiles) ? groups.first_tiles[round] : find(index);
    return {p, plan, {tile.tokens.first, tile.tokens.rows, tile.tokens.expert, order_of(p, groups.table)}, tile.column};
  }
};

// Calls visit(own_row, rows, bytes) for each of the block's stages until it returns false. Lane i learns where row i's
// segment starts.
template <class Schedule, class Visit>
DEVICE void for_each_stage(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, bool of_x,
                           Visit visit) {
  const int lane = threadIdx.x % WARP, k = (int)p.k;
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const ring_tile tile = tiles.at(index, round);
    const int half = lane >= tile.half_width;
    const int64_t row = first_row_of_half(p, half, tile.column, tile.half_width) + lane - half * tile.half_width;
    const uint16_t *own_row =
        (const uint16_t *)(of_x
                               ? address_in(FFN_FLOAT16, p.x, tile.tokens.x_row(p, min(lane, tile.tokens.count - 1)), 0)
                               : address_in(FFN_FLOAT16, weight_of_half(p, half, tile.tokens.expert), row, 0));
    for (int input = 0; input < k; input += plan.segment)
      if (!visit((const char *)(own_row + input), of_x ? tile.tokens.count : tile.rows,
                 2 * min(plan.segment, k - input)))
        return;
  }
}

template <class Loader, class Schedule>
DEVICE void produce(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, pipeline ring,
                    uint32_t stages, int warp, bool loads_x) {
  if (loads_x) stages += plan.x_offset;
  for_each_stage(p, plan, tiles, loads_x, [&](const char *own_row, int rows, int bytes) {
    ring.wait_until_empty();
    Loader::load(warp, stages + ring.stage * plan.stage_bytes, plan.pitch, own_row, rows, bytes, ring.full(), !loads_x);
    ring.advance();
    return true;
  });
  Loader::finish_loading();
}

// Keeps memory busy while the previous kernel ends, with the first weights that cannot be loaded yet. It is safe for
// weights that are still being written, too, because writes go through the same L2 cache.
template <class Loader, class Schedule>
DEVICE void prefetch(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, int warp) {
  int loadable = p.constant_weights ? plan.stages : 0, left = plan.prefetch_bytes;
  for_each_stage(p, plan, tiles, false, [&](const char *own_row, int rows, int bytes) {
    if (loadable-- > 0) return true;
    const int lane = threadIdx.x % WARP;
    if (lane < rows && lane % FFN_RING_CONSUMERS == warp) Loader::prefetch(own_row, min(bytes, left));
    return (left -= bytes) > 0;
  });
}

template <ffn_dtype DTYPE, int OCTETS, class Loader, class Schedule>
DEVICE void consume(const ffn_product &p, const ffn_ring_plan &plan, const Schedule &tiles, pipeline ring,
                    uint32_t stages, float *partial, int warp) {
  const int lane = threadIdx.x % WARP, k = (int)p.k;
  // Rows and tokens that do not exist repeat the last that does, or are stale; their sums are dropped.
  const int own_input = lane % 4 * 8;
  uint32_t x_offset[OCTETS];
  UNROLL
  for (int i = 0; i < OCTETS; i++)
    x_offset[i] = plan.x_offset + min(8 * i + lane / 4, plan.tokens - 1) * plan.pitch + 2 * own_input;

  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const ring_tile tile = tiles.at(index, round);
    const int tokens = tile.tokens.count, halves = tile.rows > tile.half_width ? 2 : 1;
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

    if (round > 0) sync_some_threads(CONSUMER_THREADS);  // the previous tile's sums have been read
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
      finish_one(p, tile.tokens, token, tile.column + output, sum, up);
    }
  }
}

// OCTETS is the number of tokens in eights.
template <ffn_dtype DTYPE, int OCTETS, bool GROUPED, class Loader>
static __global__ void __launch_bounds__(FFN_RING_THREADS, 2)
    ring_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_ring_plan plan) {
  extern __shared__ __align__(128) char shared[];
  const pipeline ring = {shared_address(shared), plan.stages};
  const uint32_t stages = shared_address(shared + plan.ring_offset);
  ring.init(Loader::ARRIVALS_PER_WARP * 2 * FFN_RING_LOADERS, FFN_RING_CONSUMERS);
  Loader::publish_barriers();
  const ring_schedule<GROUPED> tiles(p, plan, *(ffn_ring_groups *)(shared + plan.groups_offset));

  const int warp = warp_index(), producer = warp - FFN_RING_CONSUMERS;
  const bool loads_x = producer >= FFN_RING_LOADERS;
  if (producer < 0 && plan.prefetch_bytes) prefetch<Loader>(p, plan, tiles, warp);
  let_next_kernel_start(p.constant_weights);
  if (producer < 0 || loads_x) wait_for_earlier_kernels();
  if (producer < 0)
    consume<DTYPE, OCTETS, Loader>(p, plan, tiles, ring, stages, (float *)(shared + FFN_RING_BARRIER_BYTES), warp);
  else
    produce<Loader>(p, plan, tiles, ring, stages, producer % FFN_RING_LOADERS, loads_x);
  if (producer == 0)
    prefetch_next_weights(p, plan.next, GROUPED ? count_units(tiles.groups.table) : 1,
                          [&](uint32_t unit) { return GROUPED ? tiles.find(unit * plan.tiles).tokens.expert : 0; });
}

template <class Loader, ffn_dtype DTYPE>
static const void *ring_instance(int tokens, bool grouped) {
  if (grouped)
    return (const void *)(tokens <= 8 ? ring_kernel<DTYPE, 1, true, Loader> : ring_kernel<DTYPE, 2, true, Loader>);
  return (const void *)(tokens <= 8 ? ring_kernel<DTYPE, 1, false, Loader> : ring_kernel<DTYPE, 2, false, Loader>);
}
