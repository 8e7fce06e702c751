#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// Queues a kernel that lets the next one start at once, sleeps, and only then copies `from` to `to`.
void queue_late_copy(void *stream, char *to, const char *from, size_t bytes);

// Queues a kernel that overlaps with the previous one where it can, and copies a byte without waiting for it.
void queue_hasty_copy(void *stream, char *to, const char *from);

#ifdef __cplusplus
}
#endif
