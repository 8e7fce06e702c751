// The one reader of weights that may have any format.
#pragma once

#include "api/operands.h"

// Copies the caller's struct, checks it and records its memory. `experts` is 0 for a dense weight.
ffn_weight_view ffn_read_weight(ffn_call *call, const char *name, const ffn_weight *given, int32_t experts,
                                ffn_weight *copy);
