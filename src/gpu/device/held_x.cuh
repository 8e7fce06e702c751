// Brings all of x into shared memory and applies its norm. Bound by latency, so everything is asked for at once.
#pragma once

#include "gpu/device/shared_norm.cuh"

// Called by one thread, with the block's other barriers.
DEVICE void init_held_barrier(const ffn_held_x &held, char *shared) {
  barrier_init(shared_address(shared) + held.barrier, WARP);
}

// A token, or after the last one the gain and then the bias.
struct held_row {
  const char *source;
  uint32_t target;
  int bytes;

  __device__ held_row(const ffn_product &p, const ffn_held_x &held, char *shared, ffn_dtype dtype, int index) {
    const int beyond = index - (int)p.m;
    const ffn_addend &vector = beyond == 0 ? p.norm.gain : p.norm.bias;
    source = beyond < 0 ? address_in(dtype, p.x, index, 0) : (const char *)vector.data;
    target = shared_address(shared) + (beyond < 0    ? held.rows + index * held.pitch
                                       : beyond == 0 ? held.gain
                                                     : held.bias);
    bytes = source && beyond < 2 ? (int)p.k * (int)ffn_dtype_bytes(beyond < 0 ? dtype : vector.dtype) : 0;
  }
};

// A thread's own copies would wait for every scale that the producers have asked for.
DEVICE void ask_for_rows(const ffn_product &p, const ffn_held_x &held, char *shared, ffn_dtype dtype) {
#if __CUDA_ARCH__ >= 900
  if (held.by_copy_engine) {
    const held_row own(p, held, shared, dtype, threadIdx.x);
    const uint32_t barrier = shared_address(shared) + held.barrier;
    if (own.bytes && threadIdx.x >= p.m) prefetch_bulk(own.source, own.bytes);
    wait_for_earlier_kernels();
    if (threadIdx.x < WARP) barrier_arrive_expecting(barrier, own.bytes);
    if (own.bytes) load_bulk(own.target, own.source, own.bytes, barrier, false);
    return;
  }
#endif
  wait_for_earlier_kernels();
  ROLLED
  for (int index = 0; index < (int)p.m + 2; index++) {
    const held_row row(p, held, shared, dtype, index);
    ROLLED
    for (int at = threadIdx.x * FFN_CHUNK_BYTES; at < row.bytes; at += HOLDING_THREADS * FFN_CHUNK_BYTES)
      copy_async(row.target + at, row.source + at, FFN_CHUNK_BYTES);
  }
  commit_copies();
}

DEVICE void wait_for_rows(const ffn_held_x &held, char *shared) {
  if (held.by_copy_engine) return barrier_wait(shared_address(shared) + held.barrier, 0);
  wait_for_copies<0>();
  sync_some_threads(HOLDING_THREADS);
}

DEVICE void keep_a_copy(const ffn_product &p, const ffn_held_x &held, const char *shared, ffn_dtype dtype) {
  const int chunks = (int)p.k * (int)ffn_dtype_bytes(dtype) / FFN_CHUNK_BYTES;
  ROLLED
  for (int token = blockIdx.x; token < (int)p.m; token += gridDim.x) {
    ROLLED
    for (int i = threadIdx.x; i < chunks; i += HOLDING_THREADS)
      ((uint4 *)p.normalized.rows)[token * chunks + i] = ((const uint4 *)(shared + held.rows + token * held.pitch))[i];
  }
}

// Called by the block's first HOLDING_THREADS, before the earlier kernels have ended. `dtype` is that of x, where it is
// known at compile time.
DEVICE void begin_norm(const ffn_product &p, const ffn_held_x &held, char *shared, ffn_dtype dtype) {
  if (held.is_shared) return share_norm(p, held, shared, dtype);
  ask_for_rows(p, held, shared, dtype);
}

// Called by the same threads, if x has_rows. Until then they may do other work, while the rows are under way.
DEVICE void complete_norm(const ffn_product &p, const ffn_held_x &held, char *shared, ffn_dtype dtype) {
  const held_rows rows = {p.norm,   dtype,   shared + held.rows, shared + held.gain, shared + held.bias, held.pitch,
                          (int)p.m, (int)p.k};
  float *sums = (float *)(shared + held.sums);
  wait_for_rows(held, shared);
  if (dtype == FFN_BFLOAT16 && held.defers_factor) return rows.apply_gain(sums, (float *)(shared + held.factors));
  rows.normalize(sums, rows.data);
  if (p.normalized.is_wanted) keep_a_copy(p, held, shared, dtype);
}

// What is left for a token's sums to be multiplied by.
DEVICE float deferred_factor(const ffn_held_x &held, int token) {
  extern __shared__ float all_shared[];
  return held.defers_factor ? all_shared[held.factors / sizeof(float) + token] : 1;
}
