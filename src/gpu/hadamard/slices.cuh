// The Hadamard transform of runs that are a few times too long for shared memory.
//
// The highest bits of S divide each of a run's K rows into slices. A slice of the result is the transform of a sum of
// all the input's slices, each with a sign. The loader forms that sum, so a block reads its run once for each slice,
// mostly from the L2 cache. `job` describes one slice as if it were a run.
#pragma once

#include "gpu/hadamard/kernel.cuh"

DEVICE char *start_of_run(const ffn_transform &job, const ffn_hadamard_plan &plan, const void *data, int64_t stride,
                          int64_t index) {
  return ffn_element(data, job.dtype, ffn_run_start(&job, index << plan.slice_bits, stride));
}

template <ffn_dtype DTYPE, class Loader>
static __global__ void __launch_bounds__(FFN_HADAMARD_MAX_THREADS)
    hadamard_in_slices(const __grid_constant__ ffn_transform job, const __grid_constant__ ffn_hadamard_plan plan,
                       const __grid_constant__ ffn_signs given_signs) {
  extern __shared__ __align__(16) char shared_bytes[];
  float *tile = (float *)shared_bytes;
  const Loader loader = begin_transform<Loader>(job, given_signs, (char *)(tile + plan.tile_floats));
  const matrix_view matrix = {job, *(const ffn_signs *)(tile + plan.tile_floats)};
  const int bytes = (ffn_run_length(&job) << plan.slice_bits) * (int)ffn_dtype_bytes(DTYPE);

  for (int64_t index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
    tile_in_memory x(job, plan.slice_bits, start_of_run(job, plan, job.x, job.x_stride, index));
    tile_in_memory out(job, plan.slice_bits, start_of_run(job, plan, job.out, job.out_stride, index));
    if (x.first == out.first) {  // the first slice would overwrite what the others need
      uint4 *copy = (uint4 *)((char *)plan.spilled_tiles + (int64_t)blockIdx.x * bytes);
#pragma unroll 8
      for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) copy[i] = ((const uint4 *)out.first)[i];
      x.first = (char *)copy;
      __syncthreads();
    }
    ROLLED
    for (x.slice = 0; x.slice < 1 << plan.slice_bits; x.slice++) {
      loader.load(job, plan, x, tile);
      __syncthreads();
      if (x.slice == 0 && index + gridDim.x < plan.tiles)
        prefetch_input(start_of_run(job, plan, job.x, job.x_stride, index + gridDim.x), bytes);
      finish_tile<DTYPE, Loader::KIND>(matrix, plan, tile, out);
      out.first = ffn_element(out.first, DTYPE, 1 << job.bits);
      __syncthreads();
    }
  }
}
