#include "harness/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness/random.h"

size_t buffer_guard_bytes = 1024;

void die(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  va_end(values);
  fputc('\n', stderr);
  exit(1);
}

void *allocate_or_die(size_t bytes) {
  void *memory = malloc(bytes ? bytes : 1);
  if (!memory) die("out of memory: could not allocate %zu bytes", bytes);
  return memory;
}

static bool is_poison(const char *begin, const char *end) {
  while (begin < end && (unsigned char)*begin == POISON) begin++;
  return begin == end;
}

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }
static size_t mapped_bytes(const buffer *b) { return (b->bytes / page_bytes() + 3) * page_bytes(); }

static void map_between_guard_pages(buffer *b) {
  const size_t page = page_bytes(), usable = mapped_bytes(b) - 2 * page;
  b->allocation = mmap(NULL, mapped_bytes(b), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (b->allocation == MAP_FAILED || mprotect(b->allocation + page, usable, PROT_READ | PROT_WRITE))
    die("out of memory: could not map %zu bytes", b->bytes);
  memset(b->allocation + page, POISON, usable);
  b->host = b->data = b->allocation + page + usable - b->bytes;
}

#if HAS_GPU
void cuda_or_die(cudaError_t error) {
  if (error) die("GPU error: %s", cudaGetErrorString(error));
}

// Plain copies may return before they have landed, and do not order themselves with the callers' streams.
static void copy_and_wait(void *to, const void *from, size_t bytes) {
  cuda_or_die(cudaDeviceSynchronize());
  cuda_or_die(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
  cuda_or_die(cudaDeviceSynchronize());
}

static void allocate_on_gpu(buffer *b) {
  const size_t total = b->bytes + 2 * buffer_guard_bytes + (b->bytes == 0);
  cuda_or_die(cudaMalloc((void **)&b->allocation, total));
  cuda_or_die(cudaMemset(b->allocation, POISON, total));
  cuda_or_die(cudaStreamSynchronize(NULL));
  b->data = b->allocation + buffer_guard_bytes;
}

static void free_on_gpu(buffer *b) { cuda_or_die(cudaFree(b->allocation)); }

const char *device_finish(ffn_device device) {
  if (device == FFN_DEVICE_CPU) return NULL;
  cuda_or_die(cudaDeviceSynchronize());
  const cudaError_t pending = cudaGetLastError();
  return pending ? cudaGetErrorString(pending) : NULL;
}
#else
static void copy_and_wait(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }
static void allocate_on_gpu(buffer *b) { die("cannot allocate %zu bytes on a GPU without CUDA", b->bytes); }
static void free_on_gpu(buffer *b) { (void)b; }
const char *device_finish(ffn_device device) { return device == FFN_DEVICE_CPU ? NULL : "there is no CUDA"; }
#endif

buffer buffer_new(ffn_device device, size_t bytes) {
  buffer b = {.device = device, .bytes = bytes};
  if (device == FFN_DEVICE_CPU) {
    map_between_guard_pages(&b);
  } else {
    allocate_on_gpu(&b);
    b.host = memset(allocate_or_die(bytes), POISON, bytes);
  }
  return b;
}

buffer buffer_clone(const buffer *b) {
  buffer clone = {.device = b->device, .bytes = b->bytes};
  if (b->device == FFN_DEVICE_CPU) {
    map_between_guard_pages(&clone);
    memcpy(clone.data, b->data, b->bytes);
  } else {
    allocate_on_gpu(&clone);
    copy_and_wait(clone.data, b->data, b->bytes);
  }
  return clone;
}

void buffer_free(buffer *b) {
  if (b->allocation && b->device == FFN_DEVICE_CPU) munmap(b->allocation, mapped_bytes(b));
  if (b->allocation && b->device == FFN_DEVICE_GPU) {
    free_on_gpu(b);
    free(b->host);
  }
  *b = (buffer){0};
}

void buffer_upload(const buffer *b) {
  if (b->device == FFN_DEVICE_GPU && b->bytes) copy_and_wait(b->data, b->host, b->bytes);
}

void buffer_download(const buffer *b) {
  if (b->device == FFN_DEVICE_GPU && b->bytes) copy_and_wait(b->host, b->data, b->bytes);
}

uint64_t buffers_digest(const buffer *buffers, int count) {
  uint64_t hash = 0;
  for (const buffer *b = buffers; b < buffers + count; b++) {
    buffer_download(b);
    for (size_t i = 0; i < b->bytes; i += sizeof hash) {
      uint64_t word = 0;
      memcpy(&word, b->host + i, b->bytes - i < sizeof word ? b->bytes - i : sizeof word);
      hash ^= word;
      hash = random_bits(&hash);
    }
  }
  return hash;
}

bool buffer_guards_intact(const buffer *b) {
  if (!b->allocation) return true;
  if (b->device == FFN_DEVICE_CPU) return is_poison(b->allocation + page_bytes(), b->data);
  char *bands = allocate_or_die(2 * buffer_guard_bytes);
  copy_and_wait(bands, b->allocation, buffer_guard_bytes);
  copy_and_wait(bands + buffer_guard_bytes, b->data + b->bytes, buffer_guard_bytes);
  const bool intact = is_poison(bands, bands + 2 * buffer_guard_bytes);
  free(bands);
  return intact;
}
