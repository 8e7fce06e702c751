// The product of x and a row of a quantised weight, with each rounding that a kernel is permitted.
#pragma once

#include "reference/formats.h"
#include "reference/operations.h"

// What may happen to x. All but the first need FFN_QUANTIZE_X.
typedef enum {
  X_KEPT,
  X_MAY_BE_INT8,
  X_MAY_BE_INT8_OR_BFLOAT16,  // the second also lets the weight be rounded to bfloat16
  X_MAY_BE_E4M3,              // in all of a sum or none of it
  X_IS_E4M3                   // for tests that know their kernel, and want the narrower bounds
} x_rounding;

static inline bool permits_e4m3(x_rounding rounding) { return rounding == X_MAY_BE_E4M3 || rounding == X_IS_E4M3; }

enum { X_RUN = 32, E4M3_RUN = 128 };  // the stored columns that share a scale, when x is int8 and E4M3

// An element of x in each form that a kernel may give it.
typedef struct {
  interval kept, int8, bfloat16, e4m3;  // the last only for an FP8 weight
} x_forms;

// Puts x in the order of the weight's stored columns, and rounds it.
void reference_prepare_x(const interval *x, const ffn_weight *weight, int64_t expert, x_forms *forms);

// Σ x[i] · weight[i] + bias. Apart from E4M3, each run of columns may take any one of the permitted roundings.
interval reference_quantized_dot(const x_forms *x, ffn_dtype x_dtype, x_rounding rounding, const decoded *weight,
                                 int64_t k, double bias);
