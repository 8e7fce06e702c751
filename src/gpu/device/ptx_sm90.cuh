// Instructions of sm_90, each wrapped once: bulk and tensor copies, and clusters.
#pragma once

#include "gpu/device/ptx.cuh"

// True in one lane of a converged warp, in a way that lets the compiler keep that lane's work in uniform registers.
DEVICE bool elect_one_lane() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Orders this thread's ordinary use of shared memory before later use by the copy engine or wgmma.
DEVICE void fence_before_async_use() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory.
DEVICE void fence_before_async_reading_of_memory() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// The same for asynchronous copies by other threads, once a barrier has shown them to have ended. It costs nothing.
DEVICE void fence_after_others_copies() {
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The same without arriving.
DEVICE void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// ---- The copy engine. A load adds its bytes to a barrier as they land. ----

// For lines that a few blocks want, once. Lines that many blocks want get no policy at all: with one, even
// evict_normal, they arrive about a third more slowly.
DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void load_bulk(uint32_t target, const void *source, int bytes, uint32_t barrier, bool evict_first) {
#define LOAD_BULK(modifiers, operands)                                                       \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers \
               " [%0], [%1], %2, [%3]" operands ";" ::"r"(target),                           \
               "l"(source), "r"(bytes), "r"(barrier), "l"(evict_first_policy())              \
               : "memory")
  if (evict_first) LOAD_BULK(".L2::cache_hint", ", %4");
  if (!evict_first) LOAD_BULK("", "");
#undef LOAD_BULK
}

DEVICE void prefetch_tensor_map(const void *map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// With bits set in `blocks`, the box lands at the same offsets in each of those blocks of the cluster.
DEVICE void load_box(uint32_t target, const void *map, int3 corner, uint32_t barrier, uint16_t blocks,
                     bool evict_first) {
#define LOAD_BOX(modifiers, operands)                                                                        \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers       \
               " [%0], [%1, {%2, %3, %7}], [%4]" operands ";" ::"r"(target),                                 \
               "l"(map), "r"(corner.x), "r"(corner.y), "r"(barrier), "h"(blocks), "l"(evict_first_policy()), \
               "r"(corner.z)                                                                                 \
               : "memory")
  if (blocks && evict_first) LOAD_BOX(".multicast::cluster.L2::cache_hint", ", %5, %6");
  if (blocks && !evict_first) LOAD_BOX(".multicast::cluster", ", %5");
  if (!blocks && evict_first) LOAD_BOX(".L2::cache_hint", ", %6");
  if (!blocks && !evict_first) LOAD_BOX("", "");
#undef LOAD_BOX
}

DEVICE void load_box_4d(uint32_t target, const void *map, int4 corner, uint32_t barrier, bool evict_first) {
#define LOAD_BOX(modifiers, operands)                                                                  \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers \
               " [%0], [%1, {%2, %3, %4, %5}], [%6]" operands ";" ::"r"(target),                       \
               "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier),     \
               "l"(evict_first_policy())                                                               \
               : "memory")
  if (evict_first) LOAD_BOX(".L2::cache_hint", ", %7");
  if (!evict_first) LOAD_BOX("", "");
#undef LOAD_BOX
}

DEVICE void store_box(const void *map, int inner, int outer, uint32_t source) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, 0}], [%3];" ::"l"(map), "r"(inner),
               "r"(outer), "r"(source)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int STILL_READING>
DEVICE void wait_for_stores_to_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_READING) : "memory");
}

// The inverse of load_matrices.
template <bool TRANSPOSE>
DEVICE void store_matrices(uint32_t address, uint4 m) {
#define STORE_MATRICES(modifiers)                                                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifiers ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)                                                          \
               : "memory")
  if (TRANSPOSE) STORE_MATRICES(".trans");
  if (!TRANSPOSE) STORE_MATRICES("");
#undef STORE_MATRICES
}

// ---- Clusters ----

#define SPECIAL_REGISTER(function, name)          \
  DEVICE uint32_t function() {                    \
    uint32_t value;                               \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }
SPECIAL_REGISTER(rank_in_cluster, "cluster_ctarank")
SPECIAL_REGISTER(index_of_cluster, "clusterid.x")
SPECIAL_REGISTER(count_clusters, "nclusterid.x")
#undef SPECIAL_REGISTER

// The two parts of a barrier that publishes only what fence_barrier_init does, which spares a fence over the whole GPU.
DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE void sync_cluster_relaxed() {
  arrive_at_cluster();
  wait_for_cluster();
}

// Publishes only what each block has written to its own shared memory, which spares that fence too.
DEVICE void share_with_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  sync_cluster_relaxed();
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

// The same place in the shared memory of the cluster's block number `rank`.
DEVICE uint32_t address_in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void barrier_arrive_in_block(uint32_t barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(barrier, rank)) : "memory");
}

// Like a copy, it adds its bytes to that block's barrier as they land.
DEVICE void send_to_block(uint32_t target, float value, uint32_t barrier, int rank) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(address_in_block(target, rank)),
      "f"(value), "r"(address_in_block(barrier, rank))
      : "memory");
}

DEVICE const float *pointer_in_block(const float *place, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(rank));
  return place;
}
