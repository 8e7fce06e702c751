// Up to 16 tokens against native weights whose rows are dense. Bound by reading the weights.
//
// One block per multiprocessor works through tiles of up to 32 weight rows. A stage of its ring holds a long segment
// of each row, which is what memory serves fastest, and the same segment of each token, unless all of x has a place of
// its own. Weights and x have separate producers, so constant weights fill the ring while the previous kernel still
// computes x.
//
// The weights are the 16-row side of mma.sync. Consumer warps take turns along k, 32 inputs at a time, and at the end
// of a tile their sums are added in order of warp. With few outputs, two blocks may each take half of k: see
// halves.cuh.
//
// DTYPE is float32 if either operand is; see eight_inputs.cuh.
#pragma once

#include "gpu/device/held_x.cuh"
#include "gpu/device/next_weights.cuh"
#include "gpu/ring/consume.cuh"
#include "gpu/ring/produce.cuh"

// What the consumers do until they can start. With constant weights the next kernel has been let start already, unless
// the plan delays it.
template <ffn_dtype DTYPE, bool GROUPED>
DEVICE void await_x(const ffn_product &p, const ffn_ring_plan &plan, char *shared) {
  const ffn_dtype x_dtype = DTYPE == FFN_FLOAT32 ? p.x_dtype : DTYPE;
  if (!p.constant_weights) let_next_kernel_start(false);
  if (!GROUPED && p.norm.is_present) begin_norm(p, plan.held, shared, x_dtype);
  wait_for_earlier_kernels();
  if (plan.delays_next_kernel) let_next_kernel_start(true);
  if (!GROUPED && plan.held.has_rows) complete_norm(p, plan.held, shared, x_dtype);
}

template <ffn_dtype DTYPE, int OCTETS, bool GROUPED, class Loader>
static __global__ void __launch_bounds__(FFN_RING_THREADS, DTYPE == FFN_FLOAT32 ? 1 : 2)
    ring_kernel(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_ring_plan plan) {
  constexpr bool MAY_HALVE = Loader::HAS_CLUSTERS && DTYPE != FFN_FLOAT32 && !GROUPED;
  // Producers hand registers to the consumers. With groups that would come after the wait for earlier kernels, and so
  // delay the first loads; it is done only where the consumers would spill.
  constexpr bool TRADES_REGISTERS = DTYPE != FFN_FLOAT32 && (!GROUPED || OCTETS == 2);
  extern __shared__ __align__(128) char shared[];
  const pipeline ring = {shared_address(shared), plan.stages};
  const bool has_norm = !GROUPED && p.norm.is_present, holds_x = !GROUPED && plan.held.has_rows;
  ring.init(Loader::ARRIVALS_PER_WARP * (holds_x ? 1 : 2) * FFN_RING_LOADERS, FFN_RING_CONSUMERS);
  if (has_norm && threadIdx.x == 0) init_held_barrier(plan.held, shared);
  if constexpr (MAY_HALVE)
    if (plan.is_halved && threadIdx.x == 0) ring_inbox(plan, shared).init();
  Loader::publish_barriers();
  const ring_schedule<GROUPED, MAY_HALVE> tiles(p, plan, *(ffn_listed_groups *)(shared + plan.groups_offset));
  if constexpr (MAY_HALVE)
    if (plan.is_halved) arrive_at_cluster();

  if (p.constant_weights && !plan.delays_next_kernel) let_next_kernel_start(true);
  const int warp = warp_index(), producer = warp - FFN_RING_CONSUMERS;
  if (producer < 0) {
    if (TRADES_REGISTERS) Loader::take_registers();
    if (plan.prefetch_bytes) prefetch<Loader>(p, plan, tiles, warp);
    if constexpr (MAY_HALVE)
      if (plan.is_halved) ring_inbox(plan, shared).open(tiles.at(blockIdx.x, 0));
    await_x<DTYPE, GROUPED>(p, plan, shared);
    consume<DTYPE, OCTETS, Loader>(p, plan, tiles, ring, shared, warp);
  } else {
    if (TRADES_REGISTERS) Loader::give_up_registers();
    const bool loads_x = producer >= FFN_RING_LOADERS;
    if (!loads_x || !holds_x)
      produce<Loader>(p, plan, tiles, ring, shared_address(shared), producer % FFN_RING_LOADERS, loads_x);
    if (producer == 0)
      prefetch_next_weights(p, plan.next, tiles.units(), [&](uint32_t unit) { return tiles.expert_of_unit(unit); });
  }
}

template <class Loader>
static const void *ring_instance(ffn_dtype dtype, int tokens, bool grouped) {
  return instance_for(dtype, [&](auto type) {
    constexpr ffn_dtype DTYPE = decltype(type)::value;
    if (grouped) return tokens <= 8 ? ring_kernel<DTYPE, 1, true, Loader> : ring_kernel<DTYPE, 2, true, Loader>;
    return tokens <= 8 ? ring_kernel<DTYPE, 1, false, Loader> : ring_kernel<DTYPE, 2, false, Loader>;
  });
}
