// The library's own threads. Each calling thread has its own helpers, which end with it.
#pragma once

#include <stdbool.h>

typedef void ffn_thread_task(void *data, int worker);

// Runs the task once for each worker. This thread is worker 0, and a helper is the same worker in every call. If it is
// late or could not be started, this thread takes its place too.
void ffn_pool_run(int workers, ffn_thread_task *task, void *data);

// Whether so many more threads can be started. If so, none of this thread's helpers is left running.
bool ffn_pool_has_room_for(int threads);
