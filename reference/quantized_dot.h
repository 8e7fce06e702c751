// The product of x and a row of a quantised weight, with each rounding that a kernel is permitted.
#pragma once

#include "reference/formats.h"
#include "reference/operations.h"

// What may happen to x. The last two need FFN_QUANTIZE_X, and the last also lets the weight be rounded to bfloat16.
typedef enum { X_KEPT, X_MAY_BE_INT8, X_MAY_BE_INT8_OR_BFLOAT16 } x_rounding;

enum { X_RUN = 32 };  // the stored columns that share a scale when x is int8

// An element of x in each form that a kernel may give it.
typedef struct {
  interval kept, int8, bfloat16;
} x_forms;

// Puts x in the order of the weight's stored columns, and rounds it.
void reference_prepare_x(const interval *x, const ffn_weight *weight, int64_t expert, x_forms *forms);

// Σ x[i] · weight[i] + bias. Each run of columns may take any one of the permitted roundings.
interval reference_quantized_dot(const x_forms *x, ffn_dtype x_dtype, x_rounding rounding, const decoded *weight,
                                 int64_t k, double bias);
