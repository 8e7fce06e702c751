// Many tokens, with any type and strides, and any number against a quantised weight, on any GPU. Bound by float32 FMAs,
// or by decoding. It assumes no warp width.
//
// A block owns 128 tokens and 128 weight rows, and a thread 8 × 8 of their sums: 4 × 4 in each pair of halves. Both
// operands pass through shared memory as floats, [k][row], while the next DEPTH inputs wait in registers. A run of
// products is summed in order of k, and the runs are added in order.
#include "gpu/portable/slabs.cuh"

static __device__ __noinline__ void finish(const ffn_product &p, row_span tokens, int token, int64_t column, four first,
                                           four second) {
  finish_halves(p, tokens, token, column, HALF, first, second);
}

// The totals are volatile to keep them in memory, since there are no registers to spare.
DEVICE void add_to_totals(four (&sums)[8][2], volatile float (&totals)[64], bool first_run, bool last_run) {
  UNROLL
  for (int i = 0; i < 64; i++) {
    float &sum = sums[i / 8][i / 4 % 2].at[i % 4];
    if (!first_run) sum += totals[i];
    if (last_run) continue;
    totals[i] = sum;
    sum = 0;
  }
}

template <ffn_dtype DTYPE, bool GROUPED>
static __global__ void __launch_bounds__(FFN_PORTABLE_THREADS, 2) portable_tile(const __grid_constant__ ffn_product p) {
  constexpr int X_SLABS = slab_loader<DTYPE>::X_SLABS;
  __shared__ __align__(16) float x_slabs[2][X_SLABS * SLAB], weight_slabs[2][SLAB];
  const int outputs = FFN_PORTABLE_TILE / ffn_weight_count(&p);
  const block_tile tile = tile_of_block<GROUPED>(p, FFN_PORTABLE_TILE, outputs);
  if (tile.tokens.count == 0) return;
  const int64_t column = (int64_t)tile.column * outputs;

  slab_loader<DTYPE> loader(p, tile.tokens, GROUPED, first_row_of_half(p, half_of_thread(), column, HALF));
  // Each run of 32 threads covers 4 × 8 squares, which shared memory serves in few passes.
  const int own_token = (threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8) * 4;
  const int own_column = (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * 4;

  four sums[8][2] = {};
  volatile float totals[64];
  const int run = ffn_products_in_a_run(p.k);
  loader.fetch(p, p.k);
  int buffer = 0;
  for (int64_t left = p.k; left > 0; left -= DEPTH, buffer ^= 1) {
    loader.store(x_slabs[buffer], weight_slabs[buffer]);
    __syncthreads();
    loader.fetch(p, left - DEPTH);
    UNROLL
    for (int input = 0; input < DEPTH; input++) {
      four x[X_SLABS][2], w[2];
      UNROLL
      for (int h = 0; h < 2; h++) {
        UNROLL
        for (int s = 0; s < X_SLABS; s++)
          x[s][h] = *(const four *)&x_slabs[buffer][s * SLAB + input * PITCH + h * HALF + own_token];
        w[h] = *(const four *)&weight_slabs[buffer][input * PITCH + h * HALF + own_column];
      }
      UNROLL
      for (int t = 0; t < 8; t++) {
        UNROLL
        for (int c = 0; c < 8; c++) {
          float &sum = sums[t][c / 4].at[c % 4];
          sum = fmaf(x[c / 4 % X_SLABS][t / 4].at[t % 4], w[c / 4].at[c % 4], sum);
        }
      }
    }
    const int64_t done = p.k - left + DEPTH;
    if ((done & (run - 1)) == 0 && left > DEPTH) add_to_totals(sums, totals, done == run, false);
  }
  if (p.k > run) add_to_totals(sums, totals, false, true);
  UNROLL
  for (int t = 0; t < 8; t++)
    finish(p, tile.tokens, t / 4 * HALF + own_token + t % 4, column + own_column, sums[t][0], sums[t][1]);
}

const void *ffn_portable_tile_kernel(ffn_dtype dtype, bool grouped) {
  if (dtype == MIXED) return (const void *)(grouped ? portable_tile<MIXED, true> : portable_tile<MIXED, false>);
  return instance_for(
      dtype, [&](auto type) { return grouped ? portable_tile<type.value, true> : portable_tile<type.value, false>; });
}
