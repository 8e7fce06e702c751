// Where the two blocks of a cluster each take half of k, the second sends its sums to the first. They have one tile.
#pragma once

#include "gpu/device/ptx_sm90.cuh"
#include "gpu/ring/schedule.cuh"

// Its barrier, and then sums[token][output].
struct ring_inbox {
  uint32_t barrier;

  __device__ ring_inbox(const ffn_ring_plan &plan, char *shared)
      : barrier(shared_address(shared) + plan.inbox_offset) {}

  // Called by one thread, with the block's other barriers.
  __device__ void init() const { barrier_init(barrier, 1); }

  // Called by the consumers, once every thread has called arrive_at_cluster.
  __device__ void open(const ring_tile &tile) const {
    wait_for_cluster();
    if (threadIdx.x == 0 && rank_in_cluster() == 0)
      barrier_arrive_expecting(barrier, tile.tokens.count * tile.width * (int)sizeof(float));
  }

  // Returns whether this block has the whole sum, and so the output.
  __device__ bool combine(int token, int output, float &sum) const {
    const uint32_t place = barrier + FFN_RING_INBOX_BARRIER_BYTES + (token * 2 * FFN_RING_HALF + output) * sizeof sum;
    if (rank_in_cluster() != 0) {
      send_to_block(place, sum, barrier, 0);
      return false;
    }
    barrier_wait(barrier, 0);
    sum += in_shared<float>(place);
    return true;
  }
};
