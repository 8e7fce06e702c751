// The table of weight formats.
#pragma once

#include "common.h"

// X(NAME, name, rows, columns and bytes of a pack, scaling). FFN_##NAME is its ffn_dtype, and ffn_decode_##name reads
// one element of a pack.
//
// A native format is also a type of x, so tensor cores and AMX read it where it lies, with no decoder.
#define FFN_NATIVE_FORMATS(X)              \
  X(FLOAT32, float32, 1, 1, 4, FFN_NATIVE) \
  X(FLOAT16, float16, 1, 1, 2, FFN_NATIVE) \
  X(BFLOAT16, bfloat16, 1, 1, 2, FFN_NATIVE)

#define FFN_QUANTIZED_FORMATS(X)                          \
  X(INT4, int4, 1, 8, 4, FFN_WITH_ZEROS)                  \
  X(INT8, int8, 1, 1, 1, FFN_WITH_ZEROS)                  \
  X(INT8_PACKED, int8_packed, 1, 4, 4, FFN_WITH_ZEROS)    \
  X(GPTQ, gptq, 1, 8, 4, FFN_TRANSPOSED_WITH_ZEROS)       \
  X(GPTQ_V2, gptq_v2, 1, 8, 4, FFN_TRANSPOSED_WITH_ZEROS) \
  X(AWQ, awq, 8, 1, 4, FFN_TRANSPOSED_WITH_ZEROS)         \
  X(FP8, fp8, 1, 1, 1, FFN_WITH_SCALES)                   \
  X(MXFP4, mxfp4, 1, 2, 1, FFN_WITH_SCALES)               \
  X(NVFP4, nvfp4, 1, 2, 1, FFN_WITH_SCALES)               \
  X(NF4, nf4, 1, 2, 1, FFN_WITH_SCALES)                   \
  X(Q4_0, q4_0, 1, 32, 18, FFN_SCALES_INSIDE)             \
  X(Q4_1, q4_1, 1, 32, 20, FFN_SCALES_INSIDE)             \
  X(Q5_0, q5_0, 1, 32, 22, FFN_SCALES_INSIDE)             \
  X(Q5_1, q5_1, 1, 32, 24, FFN_SCALES_INSIDE)             \
  X(Q8_0, q8_0, 1, 32, 34, FFN_SCALES_INSIDE)             \
  X(Q2_K, q2_k, 1, 256, 84, FFN_SCALES_INSIDE)            \
  X(Q3_K, q3_k, 1, 256, 110, FFN_SCALES_INSIDE)           \
  X(Q4_K, q4_k, 1, 256, 144, FFN_SCALES_INSIDE)           \
  X(Q5_K, q5_k, 1, 256, 176, FFN_SCALES_INSIDE)           \
  X(Q6_K, q6_k, 1, 256, 210, FFN_SCALES_INSIDE)           \
  X(IQ4_NL, iq4_nl, 1, 32, 18, FFN_SCALES_INSIDE)         \
  X(IQ4_XS, iq4_xs, 1, 256, 136, FFN_SCALES_INSIDE)       \
  X(GGUF_MXFP4, gguf_mxfp4, 1, 32, 17, FFN_SCALES_INSIDE)

#define FFN_FORMATS(X) FFN_NATIVE_FORMATS(X) FFN_QUANTIZED_FORMATS(X)

// Each of the last three takes what the one before it does.
typedef enum {
  FFN_NATIVE,
  FFN_SCALES_INSIDE,
  FFN_WITH_SCALES,            // in an array of their own
  FFN_WITH_ZEROS,             // likewise, if there are any
  FFN_TRANSPOSED_WITH_ZEROS,  // which are required; a checkpoint has every array dense along N
} ffn_scaling;

#define FFN_FORMAT_CODE(NAME, ...) FFN_FORMAT_##NAME = FFN_##NAME,
typedef enum { FFN_FORMATS(FFN_FORMAT_CODE) } ffn_format_code;

// A struct, so that one cannot be passed where a type of x is meant.
typedef struct {
  ffn_format_code code;
} ffn_format;

FFN_INLINE bool ffn_is_format(ffn_dtype dtype) {
#define FFN_MATCHES(NAME, ...) dtype == FFN_##NAME ||
  return FFN_FORMATS(FFN_MATCHES) false;
}

FFN_INLINE ffn_format ffn_format_of(ffn_dtype dtype) {
  const ffn_format format = {(ffn_format_code)dtype};
  return format;
}

// The type whose elements a native format holds; 0 for any other.
FFN_INLINE ffn_dtype ffn_native_dtype(ffn_format format) {
#define FFN_IS_FORMAT(NAME, ...) format.code == FFN_FORMAT_##NAME ||
  return FFN_NATIVE_FORMATS(FFN_IS_FORMAT) false ? (ffn_dtype)format.code : 0;
}

typedef struct {
  ffn_pack pack;
  ffn_scaling scaling;
} ffn_format_row;

FFN_INLINE ffn_format_row ffn_row_of(ffn_format format) {
#define FFN_ROW_CASE(NAME, name, rows, columns, bytes, scaling)   \
  case FFN_FORMAT_##NAME: {                                       \
    const ffn_format_row row = {{rows, columns, bytes}, scaling}; \
    return row;                                                   \
  }
  switch (format.code) { FFN_FORMATS(FFN_ROW_CASE) }  // NOLINT(bugprone-branch-clone): rows may be alike
  __builtin_unreachable();
}

// That so many elements of a row take, without any scales that lie elsewhere.
FFN_INLINE int64_t ffn_format_bytes(ffn_format format, int64_t elements) {
  if (ffn_native_dtype(format)) return elements * ffn_dtype_bytes(ffn_native_dtype(format));
  const ffn_pack pack = ffn_row_of(format).pack;
  return elements * pack.bytes / (pack.rows * pack.columns);
}
