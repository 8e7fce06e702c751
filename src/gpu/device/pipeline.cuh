// A ring of stages in shared memory, which producers fill and consumers empty.
#pragma once

#include "gpu/device/ptx.cuh"

// One thread's place in the ring. Each stage has a `full` and an `empty` barrier, 16 bytes in all.
struct pipeline {
  uint32_t barriers;
  int stages;
  int stage = 0;
  uint32_t lap = 0;  // its lowest bit

  __device__ uint32_t full() const { return barriers + 16 * stage; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ void wait_until_full() const { barrier_wait(full(), lap); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), lap ^ 1); }  // true at once on the first lap

  __device__ void advance() {
    if (++stage < stages) return;
    stage = 0;
    lap ^= 1;
  }

  // For one who takes only every so many stages. That must divide their number.
  __device__ void advance(int distance) {
    stage += distance;
    if (stage < stages) return;
    stage -= stages;
    lap ^= 1;
  }

  // Called by so many warps, before a barrier. A warp sets up one barrier at a time, so they are dealt out.
  __device__ void init(int producers, int consumers, int warp, int warps) const {
    const int index = threadIdx.x % WARP * warps + warp;
    if (index < 2 * stages) barrier_init(barriers + 8 * index, index % 2 ? consumers : producers);
  }

  // The same by the whole block.
  __device__ void init(int producers, int consumers) const {
    init(producers, consumers, threadIdx.x / WARP, blockDim.x / WARP);
  }
};
