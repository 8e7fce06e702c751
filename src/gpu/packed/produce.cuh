// The warps that fill the packed kernel's ring.
#pragma once

#include "gpu/device/shared_norm.cuh"
#include "gpu/packed/tile.cuh"

// Lane i of a warp holds the row of x of tokens i and i + 32.
struct token_rows {
  uint32_t own[2] = {};
  int count;

  __device__ token_rows(const ffn_product &p, const row_span &tokens) : count(tokens.count) {
    UNROLL
    for (int i = 0; i < 2 && WARP * i < count; i++)
      own[i] = (uint32_t)tokens.x_row(p, min(WARP * i + (int)threadIdx.x % WARP, count - 1));
  }
};

DEVICE const char *segment_of_x(const ffn_product &p, uint32_t row, segment columns) {
  return address_of_16_bits(ffn_operand{p.x.data, (uint32_t)p.x.row_stride, 1}, row, columns.first);
}

// Every warp copies a share of everything. One alone reaches less than half of the memory's rate.
DEVICE void copy_chunks(const ffn_product &p, const ffn_packed_plan &plan, weight_tile tile, const token_rows &tokens,
                        packed_stage stage, int producer) {
  ROLLED
  for (int part = 0; part < plan.staging.part_count; part++)
    part_copier(p, plan.staging, tile, producer % 2, part, producer / 2, 1).copy(stage);

  // A warp takes one long row at a time, or four short ones.
  const int lane = threadIdx.x % WARP, bytes = FFN_OPERAND_BYTES * (stage.end - stage.first);
  const int shift = bytes > WARP / 2 * FFN_CHUNK_BYTES ? 0 : 2, lanes = WARP >> shift;
  ROLLED
  for (int first = producer << shift; first < tokens.count; first += FFN_PACKED_PRODUCERS << shift) {
    const int token = first + (lane >> 5 - shift);
    const char *source = segment_of_x(p, __shfl_sync(~0U, first < WARP ? tokens.own[0] : tokens.own[1], token), stage);
    ROLLED
    for (int at = (lane & lanes - 1) * FFN_CHUNK_BYTES; at < bytes && token < tokens.count;
         at += lanes * FFN_CHUNK_BYTES)
      copy_async(stage.x + token * plan.x_pitch + at, source + at, FFN_CHUNK_BYTES);
  }
}

// With the copy engine, the first two warps bring the scales and zero points of a half each.
constexpr int CODES_PRODUCER = 2, X_PRODUCER = 3;

DEVICE void use_copy_engine(const ffn_product &p, const ffn_packed_plan &plan, weight_tile tile,
                            const token_rows &tokens, packed_stage stage, uint32_t full, int producer) {
#if __CUDA_ARCH__ >= 900
  if (producer == CODES_PRODUCER) {
    if (elect_one_lane()) stage_boxes(p, plan.staging, tile, stage, full, plan.evicts_weights_first);
  } else if (producer == X_PRODUCER) {
    const int lane = threadIdx.x % WARP, bytes = FFN_OPERAND_BYTES * (stage.end - stage.first);
    if (lane == 0) barrier_expect(full, tokens.count * bytes);
    __syncwarp();
    UNROLL
    for (int i = 0; i < 2; i++)
      if (WARP * i + lane < tokens.count)
        load_bulk(stage.x + (WARP * i + lane) * plan.x_pitch, segment_of_x(p, tokens.own[i], stage), bytes, full,
                  false);
  } else {
    ROLLED
    for (int part = FFN_SCALES; part < plan.staging.part_count; part++)
      part_copier(p, plan.staging, tile, producer, part).copy(stage);
  }
#endif
}

template <bool BOXES, class Tiles>
DEVICE void produce_tiles(const ffn_product &p, const ffn_packed_plan &plan, const Tiles &tiles, pipeline ring,
                          uint32_t stages, int producer) {
  const bool loads_x = (!BOXES || producer == X_PRODUCER) && !plan.held.has_rows;
  bool early = BOXES;
  ROLLED
  for (uint32_t index = blockIdx.x, round = 0; index < tiles.end; index += gridDim.x, round++) {
    const packed_tile tile(p, plan, tiles.at(index, round));
    if (tile.tokens.count == 0) continue;
    const token_rows tokens(p, loads_x ? tile.tokens : row_span{});
    if (loads_x) wait_for_earlier_kernels();
    if (loads_x && plan.held.is_shared && round == 0) wait_for_shared_norm(plan.held, ring.barriers);
    for_each_stage(p, plan, ring, stages, [&](packed_stage stage) INLINED {
      // The copy engine works in order, so x would wait for all the codes that were asked for before it.
      if (producer == CODES_PRODUCER && ring.stage == plan.early_stages && early) {
        wait_for_earlier_kernels();
        barrier_wait(ring.barriers + (plan.held.has_rows ? plan.held.barrier : 0), 0);
        early = false;
      }
      ring.wait_until_empty();
      if (BOXES)
        use_copy_engine(p, plan, tile.weights, tokens, stage, ring.full(), producer);
      else
        copy_chunks(p, plan, tile.weights, tokens, stage, producer);
      barrier_arrive_after_copies(ring.full());
    });
  }
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}

// The tile_list of a dense product with few tokens.
struct one_row_of_tiles {
  int tokens;
  uint32_t end;

  __device__ block_tile at(uint32_t index, int) const { return {{0, tokens}, index}; }
};

// Each jump over what a warp does not need delays its first load. So a plan that starts_quickly has code for each
// producer.
template <bool MAY_START_QUICKLY>
DEVICE void produce(const ffn_product &p, const ffn_packed_plan &plan, const tile_list &tiles, pipeline ring,
                    uint32_t stages, int producer) {
  if (MAY_START_QUICKLY && plan.starts_quickly) {
    const one_row_of_tiles row = {(int)p.m, tiles.end};
    if (producer == CODES_PRODUCER) return produce_tiles<true>(p, plan, row, ring, stages, CODES_PRODUCER);
    if (producer == X_PRODUCER) return produce_tiles<true>(p, plan, row, ring, stages, X_PRODUCER);
    return produce_tiles<true>(p, plan, row, ring, stages, producer & 1);  // so that it is known to be neither
  }
  if (plan.staging.box_bytes) return produce_tiles<true>(p, plan, tiles, ring, stages, producer);
  produce_tiles<false>(p, plan, tiles, ring, stages, producer);
}

// The producers take over a microsecond to get going. So at the very start, each consumer asks the cache for 256 bytes
// of the block's first tile, by way of a chunk that nobody reads.
DEVICE void prefetch_head(const ffn_product &p, const ffn_packed_plan &plan, uint32_t unread) {
  constexpr int PIECE = 256, HALF_THREADS = FFN_PACKED_CONSUMERS * WARP / 2;
  const weight_tile tile = packed_tile(p, plan, {{}, blockIdx.x}).weights;
  const int half = threadIdx.x / HALF_THREADS, row = threadIdx.x % HALF_THREADS >> plan.team_shift;
  const uint32_t at = (threadIdx.x & (1 << plan.team_shift) - 1) * PIECE;
  if (row < tile.rows(p, half) && at < bytes_before(plan.staging.parts[FFN_CODES], (uint32_t)p.k - 1))
    stream_async(unread + threadIdx.x * FFN_CHUNK_BYTES,
                 part_rows(p, plan.staging, tile, half, FFN_CODES).line(row) + at);
  commit_copies();
}
