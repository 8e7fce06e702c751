// A problem's quantised weights. Each of their arrays has a guarded buffer of its own.
#pragma once

#include "harness/operands.h"

static inline bool has_scales_apart(ffn_dtype format) { return format >= FFN_INT4 && format <= FFN_NF4; }
static inline bool takes_zeros(ffn_dtype format) { return format >= FFN_INT4 && format <= FFN_AWQ; }
static inline bool has_byte_codes(ffn_dtype format) { return format == FFN_INT8 || format == FFN_INT8_PACKED; }

// Whether a checkpoint has the arrays dense along N.
static inline bool is_stored_transposed(ffn_dtype format) { return format >= FFN_GPTQ && format <= FFN_AWQ; }

// What a tier's kernels may do under FFN_QUANTIZE_X.
static inline x_rounding x_rounding_on(ffn_tier tier) {
  if (tier == FFN_TIER_SM90) return X_MAY_BE_E4M3;
  return tier == FFN_TIER_AMX ? X_MAY_BE_INT8_OR_BFLOAT16 : X_MAY_BE_INT8;
}

// Fills in the defaults, and clears what the format does not have.
weight_spec quantized_defaults(weight_spec spec, int64_t rows, int64_t columns);

void quantized_add(problem *p, ffn_device device, role which, int64_t rows, int64_t columns);
void quantized_split_gate(problem *p, bool interleaved);  // gives half of its rows to up
void quantized_fill(const problem *p, role which);        // and uploads
void quantized_upload(const problem *p, role which);

// Replaces the scale of one element of the first expert, in the host's copy. In E4M3, any number becomes 448.
void quantized_set_scale(const problem *p, role which, int64_t stored_row, int64_t column, double value);

// An element's address in the host's copy. Rows and columns are the array's own.
uint8_t *quantized_element(const problem *p, role which, weight_part array, int64_t expert, int64_t row,
                           int64_t column);

// On the device, and with no strides if it lies as in a checkpoint.
ffn_weight quantized_for_library(const problem *p, role which);
// On the host, with every field filled in.
ffn_weight quantized_for_reference(const problem *p, role which);

// Of one expert, with its scales and all else that a product reads.
double quantized_bytes(const problem *p, role which);

void quantized_describe(const problem_spec *spec, char *text, size_t size);
