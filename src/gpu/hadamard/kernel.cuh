// The Hadamard transform. Bound by memory. Everything here assumes no warp width.
//
// A block holds a tile of whole runs as floats, in shared memory unless a run is far too long for it. S is one
// butterfly for each bit of the position, in any order. So the load, a middle pass and the store each do several bits
// in registers, and most lengths cross shared memory only twice. M is applied by the load if that has tensor cores,
// else by the store.
//
// `Loader` fills the tile from what `Input` offers: see also portable.cu and sm80.cu.
#pragma once

#include "gpu/device/overlap.cuh"
#include "gpu/hadamard/butterflies.cuh"
#include "gpu/hadamard/parameters.h"

// Where a tile's elements lie in x or out. Runs follow one another, but for a gap at the end of each row.
struct tile_in_memory {
  char *first;
  int64_t gap;
  uint64_t reciprocal = 0;  // of the columns, times 2^40
  uint32_t first_column = 0;
  int runs, count;
  // See slices.cuh. The rows of a run lie 2^spread_bits times as far apart as they are long.
  int slices = 1, slice = 0, slice_distance = 0, spread_bits = 0;

  __device__ tile_in_memory(const ffn_transform &job, const ffn_hadamard_plan &plan, int64_t tile, const void *data,
                            int64_t stride) {
    const int length = ffn_run_length(&job);
    const int64_t run = tile * plan.tile_runs;
    runs = (int)ffn_min(job.m * job.runs_per_row - run, plan.tile_runs);
    count = runs * length;
    gap = stride - job.runs_per_row * length;
    first = ffn_element(data, job.dtype, gap ? ffn_run_start(&job, run, stride) : run * length);
    if (plan.tile_runs == 1) gap = 0;
    if (!gap) return;
    const int64_t in_row = ffn_min(job.runs_per_row, plan.tile_runs);  // a longer row ends at most once in the tile
    reciprocal = (UINT64_C(1) << 40) / (in_row * length) + 1;
    first_column = (uint32_t)ffn_max(in_row - (job.runs_per_row - run % job.runs_per_row), 0) * length;
  }

  // The first slice of a run.
  __device__ tile_in_memory(const ffn_transform &job, int slice_bits, char *run)
      : first(run),
        gap(((1 << slice_bits) - 1) << job.bits),
        reciprocal(UINT64_C(1) << 40 >> job.bits),
        runs(1),
        count(ffn_run_length(&job)),
        slices(1 << slice_bits),
        slice_distance(1 << job.bits),
        spread_bits(slice_bits) {}

  __device__ bool subtracts_slice(int other) const { return __popc(slice & other) % 2; }

  __device__ char *at(ffn_dtype dtype, int element) const {
    const uint32_t rows = (first_column + element) * reciprocal >> 40;
    return ffn_element(first, dtype, element + rows * gap);
  }
};

// Transforms BITS bits from `low` on, 2^LOG_WIDTH neighbours at a time. Calls finish(element, values) for each set.
template <int BITS, int LOG_WIDTH, class Finish>
DEVICE void pass(const float *tile, int count, int low, Finish finish) {
  constexpr int WIDTH = 1 << LOG_WIDTH;
  // Sets of 16 neighbours that are 256 apart share banks, so there the threads go by 512, over whole spans.
  const bool skips = BITS == 4 && low == 4;
  if (skips) count = (int)ffn_round_up(count, FFN_HADAMARD_SPAN);
#pragma unroll BITS + LOG_WIDTH < 4 ? 4 : BITS + LOG_WIDTH == 4 ? 2 : 1
  for (int item = threadIdx.x * WIDTH; item < count >> BITS; item += blockDim.x * WIDTH) {
    int element = item >> low << (low + BITS) | (item & ((1 << low) - 1));
    if (skips) element ^= (element >> 1 ^ element) & 256 ? 768 : 0;
    const float *first = tile + ffn_padded_index(element);
    float values[WIDTH << BITS];
    UNROLL
    for (int i = 0; i < 1 << BITS; i++) load_floats<WIDTH>(values + i * WIDTH, first + ffn_padded_index(i << low));
    butterflies<LOG_WIDTH, LOG_WIDTH + BITS>(values);
    finish(element, values);
  }
}

template <int MOST_BITS, int LOG_WIDTH>
DEVICE void pass_in_place(float *tile, int count, int low, int bits) {
  with_constant<1, MOST_BITS>(bits, [&](auto known) {
    pass<known.value, LOG_WIDTH>(tile, count, low, [&](int element, const float *values) {
      float *first = tile + ffn_padded_index(element);
      UNROLL
      for (int i = 0; i < 1 << known.value; i++)
        store_floats<1 << LOG_WIDTH>(first + ffn_padded_index(i << low), values + (i << LOG_WIDTH));
    });
  });
  __syncthreads();
}

template <ffn_dtype DTYPE, int BITS, int LOG_WIDTH>
DEVICE void last_pass(const float *tile, const tile_in_memory &out, int low, float scale) {
  pass<BITS, LOG_WIDTH>(tile, out.count, low, [&](int element, const float *values) {
    if (BITS == 4 && element >= out.count) return;
    char *target = out.gap ? out.at(DTYPE, element) : ffn_element(out.first, DTYPE, element);
    UNROLL
    for (int i = 0; i < 1 << BITS; i++)
      store_scaled<DTYPE, 1 << LOG_WIDTH>(ffn_element(target, DTYPE, i << low), values + (i << LOG_WIDTH), scale);
  });
}

// The caller's M, or a built-in one in shared memory.
struct matrix_view {
  const ffn_transform &job;
  const ffn_signs &signs;

  // Calls use(at), where at(a, b) gives M[a][b].
  template <class Use>
  __device__ void with_entries(Use use) const {
    if (job.matrix_dtype)
      use([&](int a, int b) {
        return load_element(job.matrix_dtype, address_in(job.matrix_dtype, job.matrix, a, b), 0);
      });
    else
      use([&](int a, int b) { return ffn_entry_is_negative(&signs, signs.row[a] + signs.column[b]) ? -1.0F : 1.0F; });
  }
};

// A thread computes WIDTH neighbouring columns of four rows of M times the run. Each sum is in order of b.
template <ffn_dtype DTYPE, int WIDTH, class Entries>
DEVICE void store_products(const ffn_transform &job, Entries at, const float *tile, const tile_in_memory &out) {
  const int quads = (job.order + 3) / 4, size = 1 << job.bits, items = out.runs * quads * size;
  for (int item = threadIdx.x * WIDTH; item < items; item += blockDim.x * WIDTH) {
    const int a = (item >> job.bits) % quads * 4;
    const int first = (item >> job.bits) / quads * job.order * size + (item & (size - 1));
    float sums[4][WIDTH] = {};
    for (int b = 0; b < job.order; b++) {
      float values[WIDTH];
      load_floats<WIDTH>(values, tile + ffn_padded_index(first + b * size));
      UNROLL
      for (int i = 0; i < 4; i++) {
        const float factor = at(min(a + i, job.order - 1), b);
        UNROLL
        for (int j = 0; j < WIDTH; j++) sums[i][j] = fmaf(factor, values[j], sums[i][j]);
      }
    }
    char *target = out.at(DTYPE, first);
    UNROLL
    for (int i = 0; i < 4; i++)
      if (a + i < job.order)
        store_scaled<DTYPE, WIDTH>(ffn_element(target, DTYPE, (a + i) * size << out.spread_bits), sums[i], job.scale);
  }
}

// Threads that read different parameters take turns, so only what is used is copied.
DEVICE void copy_signs(ffn_signs &to, const ffn_signs &from, int order) {
  for (int i = threadIdx.x; i < order; i += blockDim.x) to.row[i] = from.row[i], to.column[i] = from.column[i];
  for (int i = threadIdx.x; 32 * i < from.entries; i += blockDim.x) to.negative[i] = from.negative[i];
  __syncthreads();
}

// Everything after the load, which has done the lowest DONE bits.
template <ffn_dtype DTYPE, int DONE>
DEVICE void finish_tile(const matrix_view &matrix, const ffn_hadamard_plan &plan, float *tile,
                        const tile_in_memory &out) {
  constexpr int LOG_WIDTH = DONE == FFN_LOAD_ELEMENTS ? 0 : 2, LAST_LOW = FFN_HADAMARD_LAST_LOW;
  const ffn_transform &job = matrix.job;
  const int high = job.bits - plan.top_bits;
  if constexpr (DONE == FFN_LOAD_PRODUCTS)
    if (plan.one_pass)
      return with_constant<0, 5>(high - DONE, [&](auto bits) {
        last_pass<DTYPE, bits.value, bits.value == 5 ? 1 : 2>(tile, out, DONE, job.scale);
      });

  const bool multiplies = DONE != FFN_LOAD_PRODUCTS && ffn_has_matrix(&job);
  const int last_bits = !LOG_WIDTH || multiplies ? 0 : min(max(high - LAST_LOW, 0), FFN_HADAMARD_LAST_BITS);
  if constexpr (LOG_WIDTH)
    if (high > DONE) pass_in_place<LAST_LOW - DONE, 1>(tile, out.count, DONE, high - DONE);
  for (int low = LOG_WIDTH ? LAST_LOW + last_bits : 0; low < high; low += 3)
    pass_in_place<3, LOG_WIDTH>(tile, out.count, low, high - low);

  if (multiplies)
    matrix.with_entries([&](auto at) { store_products<DTYPE, 1 << LOG_WIDTH>(job, at, tile, out); });
  else
    with_constant<0, LOG_WIDTH ? FFN_HADAMARD_LAST_BITS : 0>(
        last_bits, [&](auto bits) { last_pass<DTYPE, bits.value, LOG_WIDTH>(tile, out, LAST_LOW, job.scale); });
}

// A thread takes 8 neighbours from each eighth of the tile.
template <ffn_dtype DTYPE>
struct vector_loader {
  static constexpr ffn_hadamard_load KIND = FFN_LOAD_VECTORS;

  __device__ vector_loader(const matrix_view &, char *) {}

  __device__ __forceinline__ void load(const ffn_transform &job, const ffn_hadamard_plan &plan, const tile_in_memory &x,
                                       float *tile) const {
    constexpr int COUNT = DTYPE == FFN_FLOAT32 ? 4 : 8;
    for (int first = 8 * threadIdx.x; first < plan.slab; first += 8 * blockDim.x) {
      const char *sources[8];  // what lies beyond the tile repeats its end, and is never used
      UNROLL
      for (int i = 0; i < 8; i++) sources[i] = ffn_element(x.first, DTYPE, min(first + i * plan.slab, x.count - 8));
      if (x.gap) {
        UNROLL
        for (int i = 0; i < 8; i++) sources[i] = x.at(DTYPE, min(first + i * plan.slab, x.count - 8));
      }
      float values[64];
      UNROLL
      for (int i = 0; i < 64; i += COUNT) load_run<DTYPE, COUNT>(sources[i / 8], i % 8, values + i);
      ROLLED
      for (int other = 1; other < x.slices; other++) {
        const float sign = x.subtracts_slice(other) ? -1 : 1;
        UNROLL
        for (int i = 0; i < 64; i += COUNT) {
          float more[COUNT];
          load_run<DTYPE, COUNT>(sources[i / 8], other * x.slice_distance + i % 8, more);
          UNROLL
          for (int j = 0; j < COUNT; j++) values[i + j] = fmaf(sign, more[j], values[i + j]);
        }
      }
      butterflies<0, 3>(values);
      if (plan.top_bits > 0) butterflies<3, 4>(values);
      if (plan.top_bits > 1) butterflies<4, 5>(values);
      if (plan.top_bits > 2) butterflies<5, 6>(values);
      UNROLL
      for (int i = 0; i < 8; i++) {
        float *target = tile + ffn_padded_index((first + i * plan.slab) & ~7);  // the mask shows its alignment
        store_floats<4>(target, values + 8 * i);
        store_floats<4>(target + 4, values + 8 * i + 4);
      }
    }
  }
};

// Called by every thread.
DEVICE void prefetch_input(const char *first, int bytes) {
  constexpr int PIECE = 2048, THREADS = 32;
  for (int offset = threadIdx.x * PIECE; threadIdx.x < THREADS && offset < bytes; offset += THREADS * PIECE)
    prefetch_bulk(first + offset, min(bytes - offset, PIECE));
}

// The loader reads x where it lies. To keep memory busy while the block computes, a later tile is prefetched.
struct direct_input {
  static constexpr bool STAGED = false;

  DEVICE void fetch(const ffn_transform &job, const ffn_hadamard_plan &plan, int64_t index, char *) {
    if (!plan.prefetches || threadIdx.x >= 32) return;
    const tile_in_memory x(job, plan, index, job.x, job.x_stride);
    if (!x.gap) prefetch_input(x.first, x.count * (int)ffn_dtype_bytes(job.dtype));
  }

  DEVICE tile_in_memory await(const ffn_transform &job, const ffn_hadamard_plan &plan, int64_t index, char *) {
    return {job, plan, index, job.x, job.x_stride};
  }
};

// Starts a kernel. `memory` gets the signs, and then what the loader keeps.
template <class Loader>
DEVICE Loader begin_transform(const ffn_transform &job, const ffn_signs &given_signs, char *memory) {
  ffn_signs &signs = *(ffn_signs *)memory;
  let_next_kernel_start(true);
  if (job.matrix_dtype) wait_for_earlier_kernels();
  if (job.signs) copy_signs(signs, given_signs, job.order);
  const Loader loader({job, signs}, memory + ffn_round_up(sizeof(ffn_signs), 16));
  wait_for_earlier_kernels();
  return loader;
}

// Shared memory is the tile, any staged input, the signs, and what the loader keeps.
template <ffn_dtype DTYPE, class Loader, class Input, bool SPILLS>
static __global__ void __launch_bounds__(FFN_HADAMARD_MAX_THREADS)
    hadamard(const __grid_constant__ ffn_transform job, const __grid_constant__ ffn_hadamard_plan plan,
             const __grid_constant__ ffn_signs given_signs) {
  extern __shared__ __align__(16) char shared_bytes[];
  float *tile = SPILLS ? plan.spilled_tiles + (int64_t)blockIdx.x * plan.tile_floats : (float *)shared_bytes;
  char *staging = shared_bytes + (SPILLS ? 0 : plan.tile_floats * sizeof(float));
  const Loader loader = begin_transform<Loader>(job, given_signs, staging + plan.staging_bytes);
  const matrix_view matrix = {job, *(const ffn_signs *)(staging + plan.staging_bytes)};
  if (Input::STAGED) Input::fetch(job, plan, blockIdx.x, staging);

  for (int64_t index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
    loader.load(job, plan, Input::await(job, plan, index, staging), tile);
    __syncthreads();
    if (index + plan.ahead < plan.tiles) Input::fetch(job, plan, index + plan.ahead, staging);
    finish_tile<DTYPE, Loader::KIND>(matrix, plan, tile, {job, plan, index, job.out, job.out_stride});
    if (!Input::STAGED && index + gridDim.x < plan.tiles) __syncthreads();
  }
}
