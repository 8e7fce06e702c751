// The built-in Hadamard matrices. Rotated checkpoints depend on every sign, so none of this may ever change.
#pragma once

#include "core/transform.h"

// Whether there is a matrix of this order. Both families have the same orders.
bool ffn_has_hadamard_matrix(int64_t order);

// The order that a family takes for a length: 1 for a power of two, and 0 if there is none.
int32_t ffn_hadamard_order_for(ffn_hadamard_family family, int64_t length);

void ffn_make_hadamard_matrix(ffn_hadamard_family family, int32_t order, bool transpose, ffn_signs *signs);

static inline bool ffn_is_power_of_two(int64_t n) { return n > 0 && (n & (n - 1)) == 0; }
