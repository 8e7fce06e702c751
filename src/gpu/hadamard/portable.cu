// The Hadamard transform on any GPU.
#include "gpu/hadamard/slices.cuh"

// For any length and alignment.
template <ffn_dtype DTYPE>
struct element_loader {
  static constexpr ffn_hadamard_load KIND = FFN_LOAD_ELEMENTS;

  __device__ element_loader(const matrix_view &, char *) {}

  __device__ void load(const ffn_transform &, const ffn_hadamard_plan &, const tile_in_memory &x, float *tile) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < x.count; i += blockDim.x)
      tile[ffn_padded_index(i)] = load_element(DTYPE, x.at(DTYPE, i), 0);
  }
};

const void *ffn_hadamard_kernel(ffn_dtype dtype, ffn_hadamard_load load, ffn_hadamard_room room) {
  const bool spills = room == FFN_RUN_SPILLS;
  return instance_for(dtype, [&](auto type) {
    using elements = element_loader<type.value>;
    using vectors = vector_loader<type.value>;
    if (load == FFN_LOAD_ELEMENTS)
      return spills ? hadamard<type.value, elements, direct_input, true>
                    : hadamard<type.value, elements, direct_input, false>;
    if (room == FFN_RUN_IN_SLICES) return hadamard_in_slices<type.value, vectors>;
    return spills ? hadamard<type.value, vectors, direct_input, true>
                  : hadamard<type.value, vectors, direct_input, false>;
  });
}
