// Small helpers for host and device code.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ffnkit.h"

#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define FFN_INLINE static __host__ __device__ __forceinline__
#define FFN_CONSTEXPR FFN_INLINE constexpr
#define FFN_EXTERN_C extern "C"
#else
#define FFN_CONSTEXPR FFN_INLINE
#define FFN_EXTERN_C
#define FFN_INLINE static inline __attribute__((always_inline))
#endif

#define FFN_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

FFN_INLINE int64_t ffn_min(int64_t a, int64_t b) { return a < b ? a : b; }
FFN_INLINE int64_t ffn_max(int64_t a, int64_t b) { return a > b ? a : b; }
FFN_INLINE int64_t ffn_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FFN_INLINE int64_t ffn_round_up(int64_t a, int64_t multiple) { return ffn_ceil_div(a, multiple) * multiple; }

FFN_INLINE int64_t ffn_dtype_bytes(ffn_dtype dtype) { return dtype == FFN_FLOAT32 ? 4 : 2; }

// Of the types of indices, scales and zero points too.
FFN_INLINE int64_t ffn_element_bytes(ffn_dtype dtype) {
  if (dtype == FFN_E8M0 || dtype == FFN_FP8 || dtype == FFN_INT8) return 1;
  return dtype == FFN_INT64 ? 8 : dtype == FFN_INT32 ? 4 : ffn_dtype_bytes(dtype);
}

// The address of an element. Like strchr, it leaves const to the caller.
FFN_INLINE char *ffn_element(const void *data, ffn_dtype dtype, int64_t index) {
  return (char *)data + index * ffn_dtype_bytes(dtype);
}

// The nearest bfloat16, for chips that have no instruction for it.
FFN_INLINE uint32_t ffn_to_bfloat16(float value) {
  uint32_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
