// The table of tiers.
#pragma once

#include "ffnkit.h"

// What a CPU kernel can ask for. A feature need not be a tier: it may be allowed at several, and missing on any chip.
typedef uint32_t ffn_features;
enum {
  FFN_HAS_NEON = 1 << 0,
  FFN_HAS_AVX2 = 1 << 1,    // with FMA and F16C
  FFN_HAS_AVX512 = 1 << 2,  // F, DQ, BW and VL
  FFN_HAS_AVX512_BF16 = 1 << 3,
  FFN_HAS_AMX = 1 << 4,  // with bfloat16
  FFN_HAS_AVX512_VNNI = 1 << 5,
  FFN_HAS_NEON_DOT = 1 << 6,
  FFN_OPTIONAL_FEATURES = FFN_HAS_AVX512_VNNI | FFN_HAS_NEON_DOT,  // a chip has a tier even without these
  FFN_ALL_OF_AVX512 = FFN_HAS_AVX2 | FFN_HAS_AVX512 | FFN_HAS_AVX512_VNNI,
};

// X(NAME, name, DEVICE, the features that it allows), from the lowest. On chips with AMX, the bfloat16 dot product is
// slower than widening.
#define FFN_TIERS(X)                                                        \
  X(SCALAR, scalar, CPU, 0)                                                 \
  X(NEON, neon, CPU, FFN_HAS_NEON | FFN_HAS_NEON_DOT)                       \
  X(AVX2, avx2, CPU, FFN_HAS_AVX2)                                          \
  X(AVX512, avx512, CPU, FFN_ALL_OF_AVX512)                                 \
  X(AVX512_BF16, avx512_bf16, CPU, FFN_ALL_OF_AVX512 | FFN_HAS_AVX512_BF16) \
  X(AMX, amx, CPU, FFN_ALL_OF_AVX512 | FFN_HAS_AMX)                         \
  X(PORTABLE, portable, GPU, 0)                                             \
  X(SM80, sm80, GPU, 0)                                                     \
  X(SM90, sm90, GPU, 0)

typedef struct {
  ffn_tier tier;
  const char *name;
  ffn_device device;
  ffn_features features;
} ffn_tier_row;

// NULL past the last, or for a value that is no tier.
const ffn_tier_row *ffn_tier_at(int index);
const ffn_tier_row *ffn_find_tier(ffn_tier tier);
