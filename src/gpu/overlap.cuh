// Overlap with the neighbouring kernels of the stream. Before sm_90 there is none.
#pragma once

#include "gpu/elements.cuh"

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Unless the weights are constant, the next kernel starts only once all work before this one has ended. An MLP's
// second product relies on that to read its weights early.
DEVICE void let_next_kernel_start(bool constant_weights) {
  if (!constant_weights) wait_for_earlier_kernels();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
