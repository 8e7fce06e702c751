// The table of weight formats.
#pragma once

#include "common.h"

// X(NAME, name, bits of an element, native). FFN_##NAME is its ffn_dtype.
//
// A native format is also a type of x, so tensor cores and AMX read it where it lies, with no decoder.
#define FFN_FORMATS(X)          \
  X(FLOAT32, float32, 32, true) \
  X(FLOAT16, float16, 16, true) \
  X(BFLOAT16, bfloat16, 16, true)

#define FFN_FORMAT_CODE(NAME, name, bits, native) FFN_FORMAT_##NAME = FFN_##NAME,
typedef enum { FFN_FORMATS(FFN_FORMAT_CODE) } ffn_format_code;

// A struct, so that one cannot be passed where a type of x is meant.
typedef struct {
  ffn_format_code code;
} ffn_format;

FFN_INLINE bool ffn_is_format(ffn_dtype dtype) {
#define FFN_MATCHES(NAME, name, bits, native) dtype == FFN_##NAME ||
  return FFN_FORMATS(FFN_MATCHES) false;
}

FFN_INLINE ffn_format ffn_format_of(ffn_dtype dtype) {
  const ffn_format format = {(ffn_format_code)dtype};
  return format;
}

// The type whose elements a native format holds; 0 for any other.
FFN_INLINE ffn_dtype ffn_native_dtype(ffn_format format) {
#define FFN_IF_NATIVE(NAME, name, bits, native) (native) && format.code == FFN_FORMAT_##NAME ? FFN_##NAME:
  return FFN_FORMATS(FFN_IF_NATIVE) 0;
}

// That so many elements of a row take, without their scales.
FFN_INLINE int64_t ffn_format_bytes(ffn_format format, int64_t elements) {
#define FFN_IF_FORMAT(NAME, name, bits, native) format.code == FFN_FORMAT_##NAME ? (bits):
  return elements * (FFN_FORMATS(FFN_IF_FORMAT) 0) / 8;
}
