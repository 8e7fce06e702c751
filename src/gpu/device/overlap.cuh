// Overlap with the neighbouring kernels of the stream, and with memory. Before sm_90 there is none.
#pragma once

#include "gpu/device/elements.cuh"

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Unless `at_once`, the next kernel starts only when all work before this one has ended. A product passes its
// constant_weights: an MLP's second product relies on that to read its weights early.
DEVICE void let_next_kernel_start(bool at_once) {
  if (!at_once) wait_for_earlier_kernels();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Starts to bring aligned memory into the L2 cache.
DEVICE void prefetch_bulk(const void *source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
#endif
}

// Starts to bring an element into the multiprocessor's own cache.
DEVICE void prefetch_nearby(const void *source) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(source));
#endif
}
