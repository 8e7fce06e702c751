// Shares work among threads: the context's, else those of the program's OpenMP runtime, else the library's own.
#pragma once

#include "ffnkit.h"

// `worker` is below the number of workers, and no two calls that run at once have the same.
typedef void (*ffn_cpu_work)(void *job, int64_t item, int worker);

// Runs items [0, count) on up to `workers` threads, each of which begins with a share of neighbouring ones. Items may
// not wait for one another.
void ffn_cpu_parallel(const ffn_context *context, int workers, int64_t count, ffn_cpu_work work, void *job);

// The same, but neighbouring items run at the same time.
void ffn_cpu_parallel_in_order(const ffn_context *context, int workers, int64_t count, ffn_cpu_work work, void *job);

// The same for items that are cheaper together. Ranges shrink as the work runs out, so that all threads end at once
// however their speeds differ. Only the last is shorter than `shortest`.
typedef void (*ffn_cpu_range_work)(void *job, int64_t begin, int64_t end, int worker);
void ffn_cpu_parallel_ranges(const ffn_context *context, int workers, int64_t count, int64_t shortest,
                             ffn_cpu_range_work work, void *job);
