// The gate on its own: out = gate(g, u), with g and u read from x. The API layer has validated it.
#pragma once

#include "core/gate.h"

typedef struct {
  int64_t m, n;  // of out; x has 2n columns
  ffn_dtype dtype;
  bool interleaved;
  ffn_gate gate;
  const void *x;
  void *out;
  int64_t x_stride, out_stride;
} ffn_gating;
