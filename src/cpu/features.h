// Facts about this machine, found once.
#pragma once

#include "core/common.h"

// The highest tier that both the build and the processor have, at or below the ceiling.
ffn_tier ffn_cpu_tier(ffn_tier ceiling);

// Whether Linux lets this process use AMX. Asking is for good, and raises the size that every signal stack must have,
// so it waits until a kernel needs it.
bool ffn_cpu_claim_amx(void);

void ffn_cpu_name(char *name, size_t size);
