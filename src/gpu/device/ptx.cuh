// Instructions of sm_80 and later, each wrapped once. Shared memory is addressed by 32-bit offsets.
#pragma once

#include "gpu/device/overlap.cuh"

constexpr int WARP = 32;

DEVICE uint32_t shared_address(const void *p) { return (uint32_t)__cvta_generic_to_shared(p); }

DEVICE uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Unlike load_shared, the compiler may merge and reorder these.
template <class Element>
DEVICE Element &in_shared(uint32_t address) {
  return *(Element *)__cvta_shared_to_generic(address);
}

// The warp's index, in a form that the compiler knows to be the same in every lane.
DEVICE int warp_index() { return __shfl_sync(~0U, (int)threadIdx.x / WARP, 0); }

// Like __syncthreads, among `threads` threads only.
DEVICE void sync_some_threads(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// The same, and whether any of them gave true.
DEVICE bool any_of_some_threads(int threads, bool own) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; bar.red.or.pred p, 1, %1, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(threads), "r"(int{own})
               : "memory");
  return __any_sync(~0U, any);  // or ptxas takes all that follows for divergent
}

// ---- Words through which blocks signal. Whoever sees one also sees what its writer had seen. ----

DEVICE uint64_t load_in_order(const uint64_t *word) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

DEVICE void store_in_order(uint64_t *word, uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

DEVICE uint64_t exchange_in_order(uint64_t *word, uint64_t value) {
  asm volatile("atom.acq_rel.gpu.global.exch.b64 %0, [%1], %0;" : "+l"(value) : "l"(word) : "memory");
  return value;
}

// Starts to bring one line into the L2 cache.
DEVICE void prefetch_line(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// ---- Barriers in shared memory ----

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
#define BARRIER_POLL "mbarrier.try_wait"
#else
#define BARRIER_POLL "mbarrier.test_wait"
#endif
  asm volatile("{ .reg .pred done; again: " BARRIER_POLL
               ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// ---- Asynchronous copies, of 16 bytes unless named otherwise ----

DEVICE const char *start_of_chunk(const char *p) { return (const char *)((uintptr_t)p & -(uintptr_t)16); }

// Reads the first `bytes` and fills the rest with zeros.
DEVICE void copy_async(uint32_t target, const void *source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

// For memory that is read once, in order.
DEVICE void stream_async(uint32_t target, const void *source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

DEVICE void copy_word_async(uint32_t target, const void *source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

DEVICE void copy_or_zero_async(uint32_t target, const void *source, bool exists) {
  asm volatile(
      "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(
          target),
      "l"(source), "r"(int{exists})
      : "memory");
}

// Hides where a pointer came from, so that it is kept in registers and not computed anew for each use.
DEVICE const char *computed_once(const char *p) {
  asm volatile("" : "+l"(p));
  return p;
}

DEVICE uint32_t computed_once(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// The same, even where registers are short, since ptxas cannot see through a shuffle of values that differ. Called by a
// whole warp.
DEVICE uint32_t kept_in_register(uint32_t value) { return __shfl_sync(~0U, value, threadIdx.x); }
DEVICE uint32_t kept_for_warp(uint32_t value) { return __shfl_sync(~0U, value + threadIdx.x % WARP, 0); }

// As __byte_perm, which spends an instruction on masking a selector that is not constant.
DEVICE uint32_t select_bytes(uint32_t word, uint32_t selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
}

// Keeps whatever is computed from the value after this point.
DEVICE uint32_t known_from_here(uint32_t value) {
  asm volatile("" : "+r"(value)::"memory");
  return value;
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}

DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// ---- Pairs of 16-bit floats ----

// (bits & mask) ^ flips in one instruction. The compiler makes two if both are constants.
DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
}

// a · b + c, rounded once. Subnormal numbers are kept.
DEVICE uint32_t multiply_add_pairs(ffn_dtype dtype, uint32_t a, uint32_t b, uint32_t c) {
  if (dtype == FFN_BFLOAT16)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE uint32_t multiply_pairs(ffn_dtype dtype, uint32_t a, uint32_t b) {
  return multiply_add_pairs(dtype, a, b, 0x80008000);  // -0
}

DEVICE uint32_t subtract_pairs(ffn_dtype dtype, uint32_t a, uint32_t b) {
  return multiply_add_pairs(dtype, b, dtype == FFN_BFLOAT16 ? 0xbf80bf80 : 0xbc00bc00, a);  // -1
}

// Unlike dropping the low bits, this keeps every NaN.
DEVICE uint32_t truncate_to_bfloat16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if __CUDA_ARCH__ >= 890
// The two E4M3 bytes in one half of a word, to float16.
DEVICE uint32_t convert_e4m3_pair(uint32_t word, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));  // a shift would cost an instruction
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(halves[half]));
  return word;
}
#endif

// ---- Tensor cores ----

// Four 8 × 8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSE = false>
DEVICE uint4 load_matrices(uint32_t address) {
  uint4 m;
  if (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  return m;
}

// The same for memory that stays as it is while `address` is valid. The compiler may merge and reorder these.
DEVICE uint4 matrices_at(uint32_t address) {
  uint4 m;
  asm("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
      : "r"(address));
  return m;
}

// sums[16 × 8] += a[16 × 16] · b[8 × 16]ᵀ. Lane i holds columns 2(i % 4) and the next, of rows i / 4 and i / 4 + 8.
template <ffn_dtype DTYPE>
DEVICE void multiply_16x8(float (&sums)[4], uint4 a, uint32_t b_low, uint32_t b_high) {
#define MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
      "{%0, %1, %2, %3};"                                          \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))
  if (DTYPE == FFN_BFLOAT16)
    MMA("bf16");
  else
    MMA("f16");
#undef MMA
}
