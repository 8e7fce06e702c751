// Cuts a product into strips of tokens and blocks of output columns, and shares the blocks among threads.
#pragma once

#include "cpu/strip.h"

void ffn_cpu_run_passes(const ffn_cpu_plan *plan);
