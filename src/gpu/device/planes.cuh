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
      at[plane][pair] = computed_once(narrow_pair(FFN_BFLOAT16, low, high));  // or it is taken apart and put together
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

  // Of four pairs.
  __device__ uint4 fragment(int plane) const { return {at[plane][0], at[plane][1], at[plane][2], at[plane][3]}; }

  __device__ __forceinline__ void set(int plane, uint4 fragment) {
    UNROLL
    for (int i = 0; i < 4; i++) at[plane][i] = (&fragment.x)[i];
  }
};

// For the products of later planes. An infinity leaves NaN in those, but the first planes alone then give the right
// result.
DEVICE float without_nan(float term) { return fmaxf(term, -FLT_MAX); }

// As multiply_16x8, for each a with each b. Tensor cores truncate, so they get only these 16 products, and an ordinary
// addition does the rest. A tensor core must wait for its last result, so the products take turns.
template <ffn_dtype A, ffn_dtype B, int AS, int BS, class SumsOf>
DEVICE void multiply_planes(const planes<A, 4> (&a)[AS], const planes<B, 2> (&b)[BS], SumsOf sums_of) {
  float terms[AS * BS][4] = {};
  UNROLL
  for (int depth = 2; depth >= 0; depth--) {
    UNROLL
    for (int i = 0; depth == 0 && i < 4 * AS * BS; i++) terms[i / 4][i % 4] = without_nan(terms[i / 4][i % 4]);
    UNROLL
    for (int plane = 0; plane <= depth; plane++) {
      if (plane >= a[0].COUNT || depth - plane >= b[0].COUNT) continue;
      UNROLL
      for (int i = 0; i < AS * BS; i++) {
        const uint32_t *right = b[i / AS].at[depth - plane];
        multiply_16x8<FFN_BFLOAT16>(terms[i], a[i % AS].fragment(plane), right[0], right[1]);
      }
    }
  }
  UNROLL
  for (int i = 0; i < 4 * AS * BS; i++) sums_of(i / 4 % AS, i / 4 / AS)[i % 4] += terms[i / 4][i % 4];
}

template <ffn_dtype A, ffn_dtype B>
DEVICE void multiply_planes(float (&sums)[4], const planes<A, 4> &a, const planes<B, 2> &b) {
  const planes<A, 4> as[] = {a};
  const planes<B, 2> bs[] = {b};
  multiply_planes(as, bs, [&](int, int) { return sums; });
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
