// The formats that have a vector unpacker, and what it yields. Any other takes its plain decoder and the panel kernel.
#pragma once

#include "core/weight.h"

// An unpacker gives a byte for each weight. The value of the first two kinds is (code - centre) · scale - minimum.
typedef enum {
  FFN_NARROW_CODES,  // at most 6 bits
  FFN_WIDE_CODES,
  FFN_E4M3_CODES,
  FFN_NF4_CODES,
} ffn_codes;

enum {
  FFN_FINE = 1,        // sums are scaled after 16 columns, not 32: the scale changes, or 16 bits would overflow
  FFN_MINIMUM = 2,     // else the minimum is zero
  FFN_ALTERNATES = 4,  // its codes come in the order 0 2 4 6, 1 3 5 7
  FFN_K_NIBBLES = 8,   // runs of 32 share their bytes, so that giving each a lane takes many shuffles
};

// X(NAME, name, codes, centre, flags). unpack_##name is the unpacker.
#define FFN_UNPACKERS(X)                                           \
  X(INT4, int4, NARROW, 8, FFN_ALTERNATES)                         \
  X(INT8, int8, WIDE, 128, 0)                                      \
  X(INT8_PACKED, bytes, WIDE, 128, 0)                              \
  X(FP8, bytes, E4M3, 0, 0)                                        \
  X(MXFP4, e2m1, NARROW, 12, FFN_ALTERNATES)                       \
  X(NVFP4, e2m1, NARROW, 12, FFN_FINE | FFN_ALTERNATES)            \
  X(NF4, nf4, NF4, 0, FFN_ALTERNATES)                              \
  X(Q4_0, q4_0, NARROW, 8, 0)                                      \
  X(Q4_1, q4_1, NARROW, 0, FFN_MINIMUM)                            \
  X(Q5_0, q5_0, NARROW, 16, 0)                                     \
  X(Q5_1, q5_1, NARROW, 0, FFN_FINE | FFN_MINIMUM)                 \
  X(Q8_0, q8_0, WIDE, 128, 0)                                      \
  X(Q2_K, q2_k, NARROW, 0, FFN_FINE | FFN_MINIMUM)                 \
  X(Q3_K, q3_k, NARROW, 4, FFN_FINE)                               \
  X(Q4_K, q4_k, NARROW, 0, FFN_MINIMUM | FFN_K_NIBBLES)            \
  X(Q5_K, q5_k, NARROW, 0, FFN_FINE | FFN_MINIMUM | FFN_K_NIBBLES) \
  X(Q6_K, q6_k, NARROW, 32, FFN_FINE)                              \
  X(IQ4_NL, iq4_nl, WIDE, 128, 0)                                  \
  X(IQ4_XS, iq4_xs, WIDE, 128, 0)                                  \
  X(GGUF_MXFP4, gguf_mxfp4, NARROW, 12, 0)

typedef struct {
  bool exists;
  ffn_codes codes;
  uint32_t centre;
  bool fine, has_minimum, alternates, has_k_nibbles;
  bool has_zeros;  // each takes the place of the centre
} ffn_unpacking;

// With coarse scales, if they lie elsewhere, and no zero points.
FFN_INLINE ffn_unpacking ffn_unpacking_of_format(ffn_format format) {
#define FFN_UNPACKER_CASE(NAME, name, CODES, centre, flags) \
  case FFN_FORMAT_##NAME:                                   \
    return (ffn_unpacking){true,                            \
                           FFN_##CODES##_CODES,             \
                           centre,                          \
                           (flags)&FFN_FINE,                \
                           (flags)&FFN_MINIMUM,             \
                           (flags)&FFN_ALTERNATES,          \
                           (flags)&FFN_K_NIBBLES,           \
                           false};
  switch (format.code) {
    FFN_UNPACKERS(FFN_UNPACKER_CASE)  // NOLINT(bugprone-branch-clone): rows may be alike
    default: return (ffn_unpacking){0};
  }
}

// Unpackers read dense rows, whose scales change only at multiples of 16 columns.
FFN_INLINE ffn_unpacking ffn_unpacking_of(const ffn_weight_view *weight) {
  ffn_unpacking unpacking = ffn_unpacking_of_format(weight->format);
  if (!unpacking.exists) return unpacking;
  const int64_t block = weight->groups > 1 ? weight->block_columns : 0;
  unpacking.exists =
      weight->column_stride == ffn_row_of(weight->format).pack.bytes && !weight->order.data && block % 16 == 0;
  unpacking.fine |= block % 32 != 0;
  unpacking.has_zeros = weight->zeros.data;
  return unpacking;
}
