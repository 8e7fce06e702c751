// A tile of the packed kernel, and a warp's share in it.
#pragma once

#include "gpu/decoding/staging.cuh"
#include "gpu/device/pipeline.cuh"
#include "gpu/device/tile_list.cuh"
#include "gpu/packed/parameters.h"

struct packed_tile {
  row_span tokens;
  weight_tile weights;

  __device__ packed_tile(const ffn_product &p, const ffn_packed_plan &plan, block_tile tile)
      : tokens(tile.tokens),
        weights{tokens.expert, (int)tile.column * plan.half_width * (p.paired ? 1 : 2), plan.half_width} {}
};

struct packed_stage : segment {
  uint32_t x;
};

// Calls visit(stage) for each of a tile's stages.
template <class Visit>
DEVICE void for_each_stage(const ffn_product &p, const ffn_packed_plan &plan, pipeline &ring, uint32_t stages,
                           Visit visit) {
  ROLLED
  for (uint32_t first = 0; first < (uint32_t)p.k; first += plan.segment, ring.advance()) {
    const uint32_t stage = stages + ring.stage * plan.stage_bytes;
    const uint32_t held = ring.barriers + plan.held.rows + FFN_OPERAND_BYTES * first;
    visit(packed_stage{{stage, first, min(first + plan.segment, (uint32_t)p.k)},
                       plan.held.has_rows ? held : stage + plan.x_offset});
  }
}

// What a consumer warp needs to multiply its share of a tile.
struct warp_share {
  const ffn_product &p;
  const ffn_packed_plan &plan;
  pipeline &ring;
  uint32_t stages;
  weight_tile weights;
  int first_row, tokens;
  int place, team_size;  // in warps

  // Calls multiply(stage) as each arrives.
  template <class Multiply>
  __device__ __forceinline__ void drain(Multiply multiply) const {
    for_each_stage(p, plan, ring, stages, [&](packed_stage stage) INLINED {
      ring.wait_until_full();
      stage.address = known_from_here(stage.address);
      if (first_row < weights.half_width) multiply(stage);
      barrier_arrive(ring.empty());
    });
  }

  // Where the lane reads column 0 of an octet's tokens, if that were staged.
  __device__ uint32_t x_row(packed_stage stage, int octet, uint32_t token) const {
    return stage.x + min(8 * octet + token, plan.tokens - 1U) * plan.x_pitch - FFN_OPERAND_BYTES * stage.first;
  }
};

// The four sums of one mma.sync among those of a half.
template <int COUNT>
DEVICE auto &sums_of_octet(float (&sums)[COUNT], int octet) {
  return *(float(*)[4])(sums + 4 * octet);
}
