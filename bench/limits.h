// What a device can do at best, measured with programs that do nothing else.
#pragma once

#include "ffnkit.h"

#ifdef __cplusplus
extern "C" {
#endif

// Bytes a second from main memory.
double cpu_read_limit(int threads, double seconds);
double gpu_read_limit(void);

// Floating-point operations a second, on the units that the tier uses for the type.
double cpu_arithmetic_limit(int threads, ffn_tier tier, ffn_dtype dtype, double seconds);
double gpu_arithmetic_limit(int multiprocessors, ffn_tier tier, ffn_dtype dtype);

#ifdef __cplusplus
}
#endif
