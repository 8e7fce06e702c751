// The options of ffn_route, which ffn_moe_block has too.
#pragma once

#include "api/operands.h"

// Reads all but the matrices of `args`, and leaves the job without its tokens and arrays.
ffn_routing ffn_read_routing(ffn_call *call, ffn_route_args args, const char *bias_name, int64_t experts,
                             int64_t top_k);
