// The norm before a product, with its defaults filled in. The API layer has validated it.
#pragma once

#include "core/e4m3_rows.h"
#include "core/operand.h"

// value = (x - mean) · factor, rounded to step_dtype; then value · (gain + offset) + bias, rounded to the type of x.
typedef struct {
  bool is_present;
  bool centres;  // else the mean is taken as zero
  ffn_dtype step_dtype;
  float epsilon, offset;
  ffn_addend gain, bias;  // one row each
} ffn_norm_view;

// A normalised copy of x, in aligned rows.
typedef struct {
  ffn_norm_view norm;
  ffn_operand from;  // with dense rows
  int64_t rows, columns;
  ffn_dtype dtype;
  void *to;
  int64_t to_stride;
  ffn_e4m3_rows narrow_out;  // if it has codes, it is written instead, from the same values
} ffn_normalizing;
