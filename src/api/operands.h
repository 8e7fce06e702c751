// Checks operands, records the memory that they cover, and puts them into a product. Outputs come last, because each
// is checked for overlap with the operands before it.
#pragma once

#include "api/call.h"

enum { FFN_ANY_DTYPE = 0 };

void ffn_check_dtype(ffn_call *call, const char *name, ffn_dtype dtype, ffn_dtype expected);
void ffn_check_shape(ffn_call *call, const char *name, const ffn_matrix *matrix, int64_t rows, int64_t columns);
void ffn_check_reserved(ffn_call *call, const char *name, int64_t reserved);

// Checks a matrix on its own, and records its memory if the call will read it.
ffn_operand ffn_check_matrix(ffn_call *call, const char *name, const ffn_matrix *matrix, bool is_read);

// Returns the row stride to use.
int64_t ffn_check_output(ffn_call *call, const ffn_matrix *out, int64_t rows, int64_t columns, ffn_dtype expected);

// Starts the call's next product, whose rows the caller then supplies.
ffn_product *ffn_add_product(ffn_call *call, int64_t m, int64_t k, ffn_dtype dtype);
ffn_product *ffn_add_product_of(ffn_call *call, const ffn_matrix *x);

// Slot 0 sets n. Slot 1 makes the product gated. `source` says in words what fixes the weight's column count.
void ffn_set_weight(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *weight,
                    const char *source);
void ffn_set_bias(ffn_call *call, ffn_product *product, int slot, const char *name, const ffn_weight *bias);
void ffn_set_output(ffn_call *call, ffn_product *product, const ffn_matrix *out, ffn_dtype expected);

ffn_gate ffn_check_gate(ffn_call *call, const ffn_activation *activation, ffn_rounding rounding);

// Everything of a gated product but its output.
ffn_product *ffn_add_gated_product(ffn_call *call, const ffn_gated_linear_args *args);
