// The three element types, defined from their formats and sharing no code with the kernels.
#pragma once

#include "ffnkit.h"

static inline int64_t element_bytes(ffn_dtype dtype) {
  if (dtype == FFN_E8M0 || dtype == FFN_FP8 || dtype == FFN_INT8) return 1;
  return dtype == FFN_INT64 ? 8 : dtype == FFN_FLOAT32 || dtype == FFN_INT32 ? 4 : 2;
}
const char *dtype_name(ffn_dtype dtype);

// To the nearest value of the type, ties to even.
double round_to(ffn_dtype dtype, double value);

double read_element(ffn_dtype dtype, const void *data, int64_t index);
void write_element(ffn_dtype dtype, void *data, int64_t index, double value);
