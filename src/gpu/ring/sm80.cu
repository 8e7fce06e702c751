// The ring kernel from Ampere on: producer warps take turns at the rows, and copy 16 bytes a lane.
#include "gpu/ring/kernel.cuh"

struct lane_loader {
  static constexpr int ARRIVALS_PER_WARP = WARP;
  static constexpr bool HAS_CLUSTERS = false;

  DEVICE void load(int warp, uint32_t target, int pitch, const char *own_row, int rows, int bytes, uint32_t full,
                   bool) {
    for (int row = warp; row < rows; row += FFN_RING_LOADERS) {
      const char *source = (const char *)__shfl_sync(~0U, (uintptr_t)own_row, row);
      for (int offset = threadIdx.x % WARP * 16; offset < bytes; offset += WARP * 16)
        copy_async(target + row * pitch + offset, source + offset, 16);
    }
    barrier_arrive_after_copies(full);
  }

  DEVICE void finish_loading() {  // a thread must outlive its copies
    commit_copies();
    wait_for_copies<0>();
  }

  DEVICE void prefetch(const char *, int) {}  // before Hopper, kernels do not overlap
  DEVICE void take_registers() {}
  DEVICE void give_up_registers() {}
  DEVICE void publish_barriers() {}
  DEVICE void finish_reading() {}
};

const void *ffn_ring_kernel_sm80(ffn_dtype dtype, int tokens, bool grouped) {
  return ring_instance<lane_loader>(dtype, tokens, grouped);
}
