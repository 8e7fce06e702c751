// Memory on either device, poisoned with NaN and guarded at both ends. A failure to get it ends the program.
#pragma once

#include <stdbool.h>

#include "ffnkit.h"

enum { POISON = 0xff };  // NaN in every type

typedef struct {
  ffn_device device;
  size_t bytes;
  char *data;  // on the device
  char *host;  // the same on the CPU; on the GPU, a copy that upload and download keep in step
  char *allocation;
} buffer;

// A CPU buffer ends against a page that cannot be touched. A GPU buffer lies between bands of this many poisoned
// bytes; set it to 0 under compute-sanitizer, which watches the edges of the allocation itself.
extern size_t buffer_guard_bytes;

buffer buffer_new(ffn_device device, size_t bytes);
void buffer_free(buffer *b);
void buffer_upload(const buffer *b);
void buffer_download(const buffer *b);  // waits for the device
bool buffer_guards_intact(const buffer *b);

// Downloads the buffers and hashes what they hold, to tell later whether any bit has changed.
uint64_t buffers_digest(const buffer *buffers, int count);

// A copy on the same device, whose `host` is not to be used.
buffer buffer_clone(const buffer *b);

// Waits for the device. Returns NULL, or the CUDA error that was pending.
const char *device_finish(ffn_device device);

void die(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));
void *allocate_or_die(size_t bytes);

#if HAS_GPU
#include "harness/gpu_runtime.h"
void cuda_or_die(cudaError_t error);
#endif
