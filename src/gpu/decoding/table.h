// The table of decoders for the tensor cores. A product takes the first that fits its weights and its main loop.
#pragma once

#include "formats/formats.h"

// The main loops. Each decoder costs compile time in each of them, so only the last has every format. One with no
// decoder at all goes to the portable kernel.
enum {
  FFN_IN_FEW_TOKENS = 1,  // packed/few_tokens.cuh
  FFN_IN_WGMMA = 2,       // wgmma/decoding.cuh
  FFN_IN_ANY_TOKENS = 4,  // packed/any_tokens.cuh
  FFN_IN_PACKED = FFN_IN_FEW_TOKENS | FFN_IN_ANY_TOKENS,
  FFN_IN_TUNED = FFN_IN_FEW_TOKENS | FFN_IN_WGMMA,
  FFN_IN_ALL = FFN_IN_TUNED | FFN_IN_ANY_TOKENS,
};

typedef enum { FFN_NO_ZEROS, FFN_NEEDS_ZEROS, FFN_MAY_HAVE_ZEROS } ffn_zeros_use;

// X(NAME, FORMAT, columns, turn, zeros, alignment, loops, its type)
//
// Scales that lie apart must cover a multiple of `columns` or a whole row, or just so many in the two E2M1 formats. A
// warp takes `turn` columns at once against few tokens, so k must then be a multiple. Rows of codes must start on a
// multiple of `alignment` bytes. INT8 stands for INT8_PACKED too.
#define FFN_DECODERS(X)                                                                            \
  X(INT4_BY_128, INT4, 128, 128, FFN_NO_ZEROS, 16, FFN_IN_TUNED, int4_decoder<128, false>)         \
  X(INT4_BY_32, INT4, 32, 64, FFN_NO_ZEROS, 16, FFN_IN_ALL, int4_decoder<32, false>)               \
  X(INT4_ZEROS_BY_128, INT4, 128, 128, FFN_NEEDS_ZEROS, 16, FFN_IN_TUNED, int4_decoder<128, true>) \
  X(INT4_ZEROS_BY_32, INT4, 32, 64, FFN_NEEDS_ZEROS, 16, FFN_IN_ALL, int4_decoder<32, true>)       \
  X(INT8_BY_64, INT8, 64, 64, FFN_NO_ZEROS, 16, FFN_IN_TUNED, int8_decoder<64, false>)             \
  X(INT8_BY_32, INT8, 32, 32, FFN_MAY_HAVE_ZEROS, 16, FFN_IN_ALL, int8_decoder<32, true>)          \
  X(FP8_BY_128, FP8, 128, 128, FFN_NO_ZEROS, 16, FFN_IN_FEW_TOKENS, fp8_decoder<128>)              \
  X(FP8_BY_64, FP8, 64, 64, FFN_NO_ZEROS, 16, FFN_IN_TUNED, fp8_decoder<64>)                       \
  X(FP8_BY_32, FP8, 32, 32, FFN_NO_ZEROS, 16, FFN_IN_ANY_TOKENS, fp8_decoder<32>)                  \
  X(MXFP4, MXFP4, 32, 64, FFN_NO_ZEROS, 16, FFN_IN_ALL, mxfp4_decoder)                             \
  X(NVFP4, NVFP4, 16, 64, FFN_NO_ZEROS, 16, FFN_IN_ALL, nvfp4_decoder)                             \
  X(NF4_BY_64, NF4, 64, 64, FFN_NO_ZEROS, 16, FFN_IN_TUNED, nf4_decoder<64>)                       \
  X(NF4_BY_32, NF4, 32, 32, FFN_NO_ZEROS, 16, FFN_IN_ANY_TOKENS, nf4_decoder<32>)                  \
  X(Q4_0, Q4_0, 0, 64, FFN_NO_ZEROS, 2, FFN_IN_ALL, q4_decoder<false>)                             \
  X(Q8_0, Q8_0, 0, 64, FFN_NO_ZEROS, 2, FFN_IN_ALL, q8_0_decoder)                                  \
  X(Q4_K, Q4_K, 0, 128, FFN_NO_ZEROS, 16, FFN_IN_ALL, q4_k_decoder)                                \
  X(Q6_K, Q6_K, 0, 128, FFN_NO_ZEROS, 2, FFN_IN_ALL, q6_k_decoder)                                 \
  X(Q4_1, Q4_1, 0, 32, FFN_NO_ZEROS, 2, FFN_IN_ANY_TOKENS, q4_decoder<true>)                       \
  X(Q5_0, Q5_0, 0, 32, FFN_NO_ZEROS, 2, FFN_IN_ANY_TOKENS, q5_decoder<false>)                      \
  X(Q5_1, Q5_1, 0, 32, FFN_NO_ZEROS, 2, FFN_IN_ANY_TOKENS, q5_decoder<true>)                       \
  X(Q2_K, Q2_K, 0, 32, FFN_NO_ZEROS, 2, FFN_IN_ANY_TOKENS, q2_k_decoder)                           \
  X(Q3_K, Q3_K, 0, 64, FFN_NO_ZEROS, 2, FFN_IN_PACKED, q3_k_decoder)                               \
  X(Q5_K, Q5_K, 0, 64, FFN_NO_ZEROS, 16, FFN_IN_PACKED, q5_k_decoder)                              \
  X(IQ4_NL, IQ4_NL, 0, 32, FFN_NO_ZEROS, 2, FFN_IN_ANY_TOKENS, iq4_nl_decoder)                     \
  X(IQ4_XS, IQ4_XS, 0, 32, FFN_NO_ZEROS, 2, FFN_IN_ANY_TOKENS, iq4_xs_decoder)                     \
  X(GGUF_MXFP4, GGUF_MXFP4, 0, 32, FFN_NO_ZEROS, 1, FFN_IN_ANY_TOKENS, gguf_mxfp4_decoder)

#define FFN_DECODER_CODE(NAME, ...) FFN_DECODER_##NAME,
typedef enum { FFN_DECODERS(FFN_DECODER_CODE) FFN_NO_DECODER } ffn_decoder;
