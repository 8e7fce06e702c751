// The values of quantised weights, defined from their formats and sharing no code with the kernels.
#pragma once

#include "reference/codes.h"
#include "reference/numbers.h"

// These take a weight in the host's memory with every stride, its block and its row step filled in. Indices that are
// out of range are clamped.

// One row, with its columns as they are stored.
void reference_decode_row(const ffn_weight *weight, int64_t expert, int64_t row, decoded *out);

// The column of the logical weight, and so of x, that a stored column is.
int64_t reference_logical_column(const ffn_weight *weight, int64_t expert, int64_t stored);
