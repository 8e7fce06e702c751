#pragma once

#include "common.h"

#define DEVICE static __device__ __forceinline__
#define INLINED __attribute__((always_inline))  // for a long lambda, whose captures would otherwise go to memory
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
