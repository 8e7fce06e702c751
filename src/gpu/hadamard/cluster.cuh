// The same as slices.cuh, on Hopper. Each block of a cluster has one slice, of the input and of the result, and its
// loader reads the others' where they are staged.
#pragma once

#include "gpu/device/layouts.h"
#include "gpu/device/ptx_sm90.cuh"
#include "gpu/hadamard/slices.cuh"

template <ffn_dtype DTYPE, class Loader, class Input>
static __global__ void __launch_bounds__(FFN_HADAMARD_MAX_THREADS)
    hadamard_in_a_cluster(const __grid_constant__ ffn_transform job, const __grid_constant__ ffn_hadamard_plan plan,
                          const __grid_constant__ ffn_signs given_signs) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(16) char shared_bytes[];
  float *tile = (float *)shared_bytes, *staging = tile + plan.tile_floats;
  char *signs = (char *)staging + plan.staging_bytes;
  const Loader loader = begin_transform<Loader>(job, given_signs, signs);
  const auto own_slice = [&](const void *data, int64_t stride, int64_t index) {
    char *run = start_of_run(job, plan, data, stride, index);
    return tile_in_memory(job, plan.slice_bits, ffn_element(run, DTYPE, rank_in_cluster() << job.bits));
  };
  tile_in_memory staged(job, 0, (char *)pointer_in_block(staging, 0));
  staged.slices = 1 << plan.slice_bits;
  staged.slice = rank_in_cluster();
  staged.slice_distance = (int)((const char *)pointer_in_block(staging, 1) - staged.first) / FFN_OPERAND_BYTES;

  Input::fetch(job, plan, own_slice(job.x, job.x_stride, index_of_cluster()), (char *)staging);
  for (int64_t index = index_of_cluster(); index < plan.tiles; index += count_clusters()) {
    wait_for_copies<0>();
    share_with_cluster();
    loader.load(job, plan, staged, tile);
    __syncthreads();
    sync_cluster_relaxed();  // all have read the staged input
    if (index + count_clusters() < plan.tiles)
      Input::fetch(job, plan, own_slice(job.x, job.x_stride, index + count_clusters()), (char *)staging);
    finish_tile<DTYPE, Loader::KIND>({job, *(const ffn_signs *)signs}, plan, tile,
                                     own_slice(job.out, job.out_stride, index));
    __syncthreads();
  }
#endif
}
