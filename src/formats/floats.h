// Floating-point formats whose scales lie elsewhere. These give q.
#pragma once

#include "formats/numbers.h"

// Quantiles of the normal distribution, as bitsandbytes defines them.
#define FFN_NF4_VALUES                                                                                              \
  {                                                                                                                 \
    -1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F, -0.28444138169288635F,                \
        -0.18477343022823334F, -0.09105003625154495F, 0.0F, 0.07958029955625534F, 0.16093020141124725F,             \
        0.24611230194568634F, 0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, \
        1.0F                                                                                                        \
  }

FFN_INLINE float ffn_decode_fp8(const uint8_t *pack, int i) { return ffn_widen_e4m3(pack[i]); }

// These two give 2q, and their scales are halved.
FFN_INLINE float ffn_decode_mxfp4(const uint8_t *pack, int i) { return (float)ffn_twice_e2m1(ffn_field(pack, 4, i)); }
FFN_INLINE float ffn_decode_nvfp4(const uint8_t *pack, int i) { return ffn_decode_mxfp4(pack, i); }

FFN_INLINE float ffn_decode_nf4(const uint8_t *pack, int i) {
  static const float values[16] = FFN_NF4_VALUES;
  return values[ffn_field(pack, 4, 1 - i)];
}
