// Adds the splits that a product has left in the workspace, and finishes it. Bound by latency.
//
// An item is the same four columns of both halves, for one token. Each of its adders takes its splits in order, and
// then the adders are added in a fixed tree.
#include "gpu/device/epilogue.cuh"
#include "gpu/splits/parameters.h"

constexpr uint32_t BATCH = 8;  // splits whose loads are under way together

static __global__ void __launch_bounds__(FFN_ADDING_THREADS)
    add_splits(const __grid_constant__ ffn_product p, const ffn_stored_splits splits, uint32_t adder_bits) {
  const uint32_t fours = splits.half_width / 4, row_items = splits.tiles * fours, items = (uint32_t)p.m * row_items;
  const uint32_t thread = blockIdx.x * FFN_ADDING_THREADS + threadIdx.x, adders = 1 << adder_bits;
  const uint32_t item = thread >> adder_bits, adder = thread & (adders - 1);
  const uint32_t token = item / row_items, tile = item % row_items / fours;
  const uint32_t column = tile * splits.half_width * (p.paired ? 1 : 2) + item % fours * 4;
  const four *sums = (const four *)splits.sums + 2 * item - item % fours;  // in the first half of split 0
  let_next_kernel_start(true);  // its product has let this one start only when that was safe
  wait_for_earlier_kernels();
  if (adder == 0 && token < p.m && column < p.n) prefetch_addends(p, {0, (int)p.m}, token, column);

  four totals[2] = {};
  ROLLED
  for (uint32_t first = adder; first < splits.count && item < items; first += BATCH * adders) {
    four parts[BATCH][2] = {};
    UNROLL
    for (uint32_t i = 0, split = first; i < BATCH; i++, split += adders) {
      if (split < splits.count) {
        parts[i][0] = sums[2 * split * items];
        parts[i][1] = sums[2 * split * items + fours];
      }
    }
    UNROLL
    for (int i = 0; i < 8 * BATCH; i++) totals[i / 4 % 2].at[i % 4] += parts[i / 8][i / 4 % 2].at[i % 4];
  }
  ROLLED
  for (uint32_t distance = 1; distance < adders; distance *= 2) {
    UNROLL
    for (int i = 0; i < 8; i++) totals[i / 4].at[i % 4] += __shfl_xor_sync(~0U, totals[i / 4].at[i % 4], distance);
  }
  if (adder == 0) finish_halves(p, {0, (int)p.m}, token, column, splits.half_width, totals[0], totals[1]);
}

const void *ffn_add_splits_kernel(void) { return (const void *)add_splits; }
