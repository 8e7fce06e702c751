// A copy of a 16-bit x in E4M3.
#pragma once

#include "core/product.h"

typedef struct {
  ffn_operand from;
  int64_t rows, columns;
  ffn_dtype dtype;
  ffn_e4m3_rows to;
  bool settled;  // all work before the previous step had ended when this one starts, and that step is independent of it
} ffn_narrowing;
