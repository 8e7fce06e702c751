// ggml's own threads. They spin between its nodes, so a second pool would have to fight them for the cores.
#pragma once

#include <stdbool.h>

#include "ffnkit.h"

// Finds the OpenMP runtime of ggml's CPU back end. False if it has none.
bool team_find(void);

// An ffn_parallel_for. `threads` points to the size of ggml's team, an int32_t.
void team_run(void *threads, int64_t count, ffn_task task, void *task_data);
