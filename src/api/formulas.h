// Checks the gate and the norm, and fills in their defaults. `dtype` is that of x, which stepwise rounding rounds to.
#pragma once

#include "api/operands.h"

ffn_gate ffn_check_gate(ffn_call *call, const ffn_activation *activation, ffn_rounding rounding, ffn_dtype dtype);

// The same for an activation that has no u to multiply by.
ffn_gate ffn_check_activation(ffn_call *call, const ffn_activation *activation, ffn_rounding rounding, ffn_dtype dtype);

// `norm` may be NULL.
ffn_norm_view ffn_read_norm(ffn_call *call, const ffn_norm *norm, ffn_rounding rounding, ffn_dtype dtype,
                            int64_t length);
