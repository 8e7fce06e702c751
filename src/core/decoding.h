// Writes out a weight's values, as [experts · n, k]. The API layer has validated it.
#pragma once

#include "core/weight.h"

typedef struct {
  int32_t experts;  // at least 1
  int64_t n, k;
  ffn_weight_view weight;
  ffn_dtype out_dtype;
  void *out;
  int64_t out_stride;
} ffn_decoding;
