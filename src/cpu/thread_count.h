// How many threads a call uses unless it is told.
#pragma once

#include <stdbool.h>

// Looks up what is too slow for every call: the cgroup's quota and the program's OpenMP runtime.
void ffn_cpu_survey(void);

// The same, if it has never been done or, with `may_allocate`, not lately.
void ffn_cpu_survey_if_due(bool may_allocate);

// What the calling thread's affinity mask allows now, within what the last survey found.
int ffn_cpu_default_threads(void);

// The lowest answer that ffn_cpu_default_threads has given.
int ffn_cpu_fewest_default_threads(void);
