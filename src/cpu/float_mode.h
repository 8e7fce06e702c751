// A thread may flush subnormal numbers to zero, round another way or trap. Kernels run with none of that, so that their
// bits do not depend on which thread computed them. Where flushing is wanted, the back end sets it itself.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

enum {
  FFN_DEFAULT_FLOAT_MODE = 0x1f80,                            // every exception masked
  FFN_FLUSHING_FLOAT_MODE = FFN_DEFAULT_FLOAT_MODE | 0x8040,  // subnormal operands and results are zero
};
static inline uintptr_t ffn_float_mode(void) { return _mm_getcsr() & ~(unsigned)_MM_EXCEPT_MASK; }
static inline void ffn_set_float_mode(uintptr_t mode) { _mm_setcsr((unsigned)mode); }

#elif defined(__aarch64__)

enum { FFN_DEFAULT_FLOAT_MODE = 0, FFN_FLUSHING_FLOAT_MODE = 1 << 24 };
static inline uintptr_t ffn_float_mode(void) {
  uintptr_t mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void ffn_set_float_mode(uintptr_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }

#else
#include <fenv.h>

enum { FFN_DEFAULT_FLOAT_MODE = FE_TONEAREST, FFN_FLUSHING_FLOAT_MODE = FE_TONEAREST };
static inline uintptr_t ffn_float_mode(void) { return (uintptr_t)fegetround(); }
static inline void ffn_set_float_mode(uintptr_t mode) { fesetround((int)mode); }

#endif

// Returns the mode to restore.
static inline uintptr_t ffn_enter_default_float_mode(void) {
  const uintptr_t mode = ffn_float_mode();
  if (mode != FFN_DEFAULT_FLOAT_MODE) ffn_set_float_mode(FFN_DEFAULT_FLOAT_MODE);
  return mode;
}

static inline void ffn_restore_float_mode(uintptr_t mode) {
  if (mode != FFN_DEFAULT_FLOAT_MODE) ffn_set_float_mode(mode);
}
