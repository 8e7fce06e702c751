// Checks operands and records the memory that they cover. Outputs come last, because each is checked for overlap with
// the operands before it.
#pragma once

#include "api/call.h"

enum { FFN_ANY_DTYPE = 0 };  // of the three floating-point ones

void ffn_refuse_dtype(ffn_call *call, const char *name, const char *expected, ffn_dtype dtype);
void ffn_check_dtype(ffn_call *call, const char *name, ffn_dtype dtype, ffn_dtype expected);
void ffn_check_shape(ffn_call *call, const char *name, const ffn_matrix *matrix, int64_t rows, int64_t columns);
void ffn_check_reserved(ffn_call *call, const char *name, int64_t reserved);
void ffn_check_flag(ffn_call *call, const char *name, int64_t flag);
void ffn_check_range(ffn_call *call, const char *name, const char *what, int64_t value, int64_t low, int64_t high);

// Whether a factor has the bits of a zeroed struct. Whoever means zero can say -0.
bool ffn_is_unset(float factor);
void ffn_check_scale(ffn_call *call, float scale);                                   // which has no default
float ffn_read_factor(ffn_call *call, const char *name, float factor, float usual);  // which has one

bool ffn_same_matrix(const ffn_matrix *a, const ffn_matrix *b);
bool ffn_is_given(const ffn_matrix *optional);

// Checks a matrix on its own, and records its memory if the call will read it.
ffn_operand ffn_check_matrix(ffn_call *call, const char *name, const ffn_matrix *matrix, bool is_read);
ffn_indices ffn_check_indices(ffn_call *call, const char *name, const ffn_matrix *matrix);

// `experts` is 0 for a dense weight.
void ffn_check_expert_count(ffn_call *call, const char *name, const ffn_weight *weight, int32_t experts);
ffn_weight_view ffn_check_native_weight(ffn_call *call, const char *name, const ffn_weight *weight, int32_t experts,
                                        bool is_read);

// These make a copy of the caller's struct first.
void ffn_copy_weight(ffn_call *call, const char *name, const ffn_weight *given, ffn_weight *copy);
ffn_weight_view ffn_read_native_weight(ffn_call *call, const char *name, const ffn_weight *given, int32_t experts,
                                       ffn_weight *copy);
ffn_addend ffn_read_bias(ffn_call *call, const char *name, const ffn_weight *bias, int32_t experts, int64_t length,
                         ffn_dtype expected);

// These return the row stride to use.
int64_t ffn_check_output(ffn_call *call, const char *name, const ffn_matrix *out, int64_t rows, int64_t columns,
                         ffn_dtype expected);
int64_t ffn_check_index_output(ffn_call *call, const char *name, const ffn_matrix *out, int64_t rows, int64_t columns);

// Absent if it is not given.
ffn_addend ffn_read_residual(ffn_call *call, const ffn_matrix *residual, const ffn_matrix *out, int64_t rows,
                             int64_t columns);
