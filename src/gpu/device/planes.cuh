// Products with a float32 operand, on the tensor cores. A number is split exactly into planes of bfloat16, each of
// which holds the next 8 of its bits. Only products of planes that lie below float32's last place are left out.
#pragma once

#include <float.h>

#include "gpu/device/ptx.cuh"

// Pairs of neighbouring elements. The first plane has their highest bits.
template <ffn_dtype DTYPE, int PAIRS>
struct planes {
  static constexpr int COUNT = DTYPE == FFN_FLOAT32 ? 3 : DTYPE == FFN_FLOAT16 ? 2 : 1;
  uint32_t at[COUNT][PAIRS];

  __device__ __forceinline__ void split(int pair, float low, float high) {
    at[0][pair] = truncate_to_bfloat16_pair(low, high);  // rounding could reach infinity
    UNROLL
    for (int plane = 1; plane < COUNT; plane++) {
      const float2 taken = widen_pair(FFN_BFLOAT16, at[plane - 1][pair]);
      low -= taken.x;
      high -= taken.y;
      at[plane][pair] = narrow_pair(FFN_BFLOAT16, low, high);
    }
  }

  // The same for two 16-bit elements, as they lie in memory.
  __device__ __forceinline__ void split(int pair, uint32_t bits) {
    const float2 wide = widen_pair(DTYPE, bits);
    if (DTYPE == FFN_BFLOAT16)
      at[0][pair] = bits;
    else
      split(pair, wide.x, wide.y);
  }
};

// As multiply_16x8. Tensor cores truncate, so they get only these 16 products, and an ordinary addition does the rest.
template <ffn_dtype A, ffn_dtype B>
DEVICE void multiply_planes(float (&sums)[4], const planes<A, 4> &a, const planes<B, 2> &b) {
  float terms[4] = {};
  UNROLL
  for (int depth = 2; depth >= 0; depth--) {
    // An infinity leaves NaN in its later planes, but the first planes alone then give the right result.
    UNROLL
    for (int i = 0; depth == 0 && i < 4; i++) terms[i] = fmaxf(terms[i], -FLT_MAX);
    UNROLL
    for (int i = 0; i <= depth; i++) {
      if (i >= a.COUNT || depth - i >= b.COUNT) continue;
      multiply_16x8<FFN_BFLOAT16>(terms, {a.at[i][0], a.at[i][1], a.at[i][2], a.at[i][3]}, b.at[depth - i][0],
                                  b.at[depth - i][1]);
    }
  }
  UNROLL
  for (int i = 0; i < 4; i++) sums[i] += terms[i];
}

// Calls visit(constant<the type of x>, constant<that of the weights>) for a product that ffn_suits_planes.
template <class Visit>
DEVICE void with_plane_types(const ffn_product &p, Visit visit) {
  const ffn_dtype weights = ffn_native_dtype(p.weight[0].format);
  const constant<FFN_FLOAT32> float32;
  if (p.x_dtype == FFN_BFLOAT16) return visit(constant<FFN_BFLOAT16>(), float32);
  if (p.x_dtype == FFN_FLOAT16) return visit(constant<FFN_FLOAT16>(), float32);
  if (weights == FFN_BFLOAT16) return visit(float32, constant<FFN_BFLOAT16>());
  if (weights == FFN_FLOAT16) return visit(float32, constant<FFN_FLOAT16>());
  visit(float32, float32);
}
