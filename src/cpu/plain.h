// The shared decoders, for the layouts and instruction sets that have no unpacker.
#pragma once

#include "core/weight.h"

// Writes `rows` by `columns` values of a quantised weight, from `corner` on.
void ffn_cpu_decode_plainly(const ffn_weight_view *weight, ffn_place corner, int64_t rows, int64_t columns, float *to,
                            int64_t to_stride);
