// Facts about this machine, found once.
#pragma once

#include "ffnkit.h"

// The highest tier that both the build and the processor have, at or below the ceiling.
ffn_tier ffn_cpu_tier(ffn_tier ceiling);

void ffn_cpu_name(char *name, size_t size);
