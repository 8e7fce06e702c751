// The ring kernel on Hopper: each lane of a producer asks the copy engine for one row's segment.
#include "gpu/device/ptx_sm90.cuh"
#include "gpu/device/ptx_wgmma.cuh"
#include "gpu/ring/kernel.cuh"

struct bulk_loader {
  static constexpr int ARRIVALS_PER_WARP = 1;
  static constexpr bool HAS_CLUSTERS = true;

  DEVICE void load(int warp, uint32_t target, int pitch, const char *own_row, int rows, int bytes, uint32_t full,
                   bool evict_first) {
    const int lane = threadIdx.x % WARP;
    const bool copies = lane < rows && lane % FFN_RING_LOADERS == warp;
    const int copied_rows = __popc(__ballot_sync(~0U, copies));
    if (lane == 0) barrier_arrive_expecting(full, copied_rows * bytes);
    __syncwarp();
    if (copies) load_bulk(target + lane * pitch, own_row, bytes, full, evict_first);
  }
  DEVICE void finish_loading() {}
  DEVICE void prefetch(const char *source, int bytes) { prefetch_bulk(source, bytes); }

  // Two blocks on a multiprocessor have 64 registers a thread, with which consumers could not overlap their loads.
  DEVICE void take_registers() { grow_registers<88>(); }
  DEVICE void give_up_registers() { shrink_registers<40>(); }

  DEVICE void publish_barriers() { fence_barrier_init(); }
  DEVICE void finish_reading() { fence_before_async_use(); }  // or the next copy could overtake a read
};

const void *ffn_ring_kernel_sm90(ffn_dtype dtype, int tokens, bool grouped) {
  return ring_instance<bulk_loader>(dtype, tokens, grouped);
}
