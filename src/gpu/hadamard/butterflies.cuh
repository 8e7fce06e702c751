// What the Hadamard kernels do with the values in a thread's registers.
#pragma once

#include "gpu/device/elements.cuh"

// Transforms the bits of the index from LOW up to HIGH.
template <int LOW, int HIGH, int COUNT>
DEVICE void butterflies(float (&values)[COUNT]) {
  UNROLL
  for (int bit = LOW; bit < HIGH; bit++) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (i >> bit & 1) continue;
      const float a = values[i], b = values[i + (1 << bit)];
      values[i] = a + b;
      values[i + (1 << bit)] = a - b;
    }
  }
}

template <int WIDTH>
DEVICE void load_floats(float *to, const float *from) {
  if constexpr (WIDTH == 4) {
    const float4 v = *(const float4 *)from;
    to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
  } else if constexpr (WIDTH == 2) {
    const float2 v = *(const float2 *)from;
    to[0] = v.x, to[1] = v.y;
  } else {
    *to = *from;
  }
}

template <int WIDTH>
DEVICE void store_floats(float *to, const float *from) {
  if constexpr (WIDTH == 4)
    *(float4 *)to = make_float4(from[0], from[1], from[2], from[3]);
  else if constexpr (WIDTH == 2)
    *(float2 *)to = make_float2(from[0], from[1]);
  else
    *to = *from;
}

template <ffn_dtype DTYPE, int WIDTH>
DEVICE void store_scaled(char *target, const float *values, float scale) {
  if constexpr (WIDTH == 1)
    store_element(DTYPE, target, 0, values[0] * scale);
  else if constexpr (WIDTH == 2)
    *(uint32_t *)target = narrow_pair(DTYPE, values[0] * scale, values[1] * scale);
  else
    store_aligned_four(DTYPE, target, {{values[0] * scale, values[1] * scale, values[2] * scale, values[3] * scale}});
}
