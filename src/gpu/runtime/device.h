// What the GPU back end asks of a vendor's runtime, apart from launches. See cuda/ and hip/.
#pragma once

#include "common.h"

enum { FFN_GPU_MAX_DEVICES = 64 };

typedef struct {
  ffn_tier tier;
  int multiprocessors;         // of the whole GPU
  int shared_bytes;            // the most that one block can have
  int clock_mhz;               // at most; this and the next are 0 if unknown
  double memory_bytes_per_us;  // nominal
  bool reads_host_memory;      // any, as on Grace Hopper
  bool has_memory_pools;       // which allocate and free in the order of a stream
  char name[128];
} ffn_gpu_facts;

// Succeeds if the GPU is there, after which ffn_gpu_facts_of may be called for it.
ffn_status ffn_gpu_find(int index);
const ffn_gpu_facts *ffn_gpu_facts_of(const ffn_context *context);

// What each of two blocks on a multiprocessor can have.
static inline int ffn_gpu_half_of_shared_bytes(const ffn_context *context) {
  enum { KEPT_FOR_A_BLOCK = 1024 };  // by CUDA
  return (ffn_gpu_facts_of(context)->shared_bytes - KEPT_FOR_A_BLOCK) / 2;
}

// As in ffn_backend.
ffn_status ffn_gpu_enter(const ffn_context *context, void **previous);
void ffn_gpu_leave(void *previous);
ffn_status ffn_gpu_allocate(const ffn_context *context, size_t bytes, void **memory);
void ffn_gpu_release(const ffn_context *context, void *memory);

// Those that the call's stream may use. Only between enter and leave.
int ffn_gpu_multiprocessors(const ffn_context *context);

typedef enum { FFN_REACHABLE, FFN_ON_HOST, FFN_ON_ANOTHER_GPU } ffn_gpu_place;
ffn_status ffn_gpu_locate(const void *address, ffn_gpu_place *place);
bool ffn_gpu_is_capturing(const ffn_context *context);
