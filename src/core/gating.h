// The gate on its own: out = gate(x, up). The API layer has validated it.
#pragma once

#include "core/gate.h"

typedef struct {
  int64_t m, n;  // of out
  ffn_dtype dtype;
  bool interleaved;  // x has 2n columns, of which the odd ones take the place of up
  ffn_gate gate;
  const void *x, *up;
  void *out;
  int64_t x_stride, up_stride, out_stride;
} ffn_gating;
