// The OpenMP runtime of the program, if it has one, as PyTorch does. Work then runs on its threads, since a second pool
// would spin against them. The library links no runtime, so it never decides which one a program gets.
#pragma once

#include "cpu/pool.h"

// The program may load one at any time. The others answer for what this has found so far.
void ffn_openmp_look_up(void);

// The cores that the runtime may use, and the threads of its next team. Both are 0 if there is no runtime.
int ffn_openmp_cores(void);
int ffn_openmp_threads(void);

// Runs the task once for each worker, on a team of `threads`. False, having run nothing, if there is no runtime or it
// is not safe to use.
bool ffn_openmp_run(int threads, int workers, ffn_thread_task *task, void *data);
