// Rounds a native weight to a quantised format. The API layer has validated all but its values.
#pragma once

#include "core/weight.h"

// X(NAME, name, the least magnitude that the format cannot hold). GGUF's scales are float16.
#define FFN_ENCODED_FORMATS(X) \
  X(INT4, int4, INFINITY)      \
  X(INT8, int8, INFINITY)      \
  X(FP8, fp8, INFINITY)        \
  X(MXFP4, mxfp4, INFINITY)    \
  X(Q4_0, q4_0, 8 * 65520.0F)  \
  X(Q8_0, q8_0, 127 * 65520.0F)

typedef struct {
  int32_t experts;  // at least 1
  int64_t n, k;
  ffn_weight_view weight;
  ffn_weight_view out;  // its data and scales are written, and have no gaps
} ffn_encoding;
