// Facts about this machine, found once.
#pragma once

#include "common.h"
#include "core/tiers.h"

// The highest tier that the processor has, at or below the ceiling if there is one.
ffn_tier ffn_cpu_tier(ffn_tier ceiling);

// Those that the processor has and the tier allows.
ffn_features ffn_cpu_features(ffn_tier tier);

// Whether weights that are read once had better be prefetched into the first-level cache than the second, and in few
// streams. That makes a Zen 5 up to half as fast again, and a Xeon slower. A Zen 4 is assumed to be like the first.
bool ffn_cpu_streams_to_l1(void);

// Whether Linux lets this process use AMX. Asking is for good, and raises the size that every signal stack must have,
// so it waits until a kernel needs it.
bool ffn_cpu_claim_amx(void);

void ffn_cpu_name(char *name, size_t size);
