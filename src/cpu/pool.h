// The library's own threads. Each calling thread has its own helpers, which end with it.
#pragma once

#include <stdbool.h>

// A thread has the same number in every call. The caller's is 0.
typedef void ffn_thread_task(void *data, int thread);

// Runs the task on this thread and on up to `helpers` others, and returns when all that began have finished. A helper
// that is late or could not be started is left out, so this thread alone must be able to do all the work.
void ffn_pool_run(int helpers, ffn_thread_task *task, void *data);

// Whether so many more threads can be started. If so, none of this thread's helpers is left running.
bool ffn_pool_has_room_for(int threads);
