#pragma once

#include "cpu/strip.h"

// False, having done nothing, for a product that runs faster in passes.
bool ffn_cpu_run_as_grid(const ffn_cpu_plan *plan, const ffn_cpu_entry *entry);
