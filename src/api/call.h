// One API call, from its first check to its last kernel. The first failure sticks and later checks do nothing, so an
// operation reads as a plain list of its requirements.
#pragma once

#include "api/region.h"
#include "core/backend.h"

// Those of ffn_moe_block: eight weights, seven biases and gains, x, the residual, out and the workspace.
enum { FFN_MAX_REGIONS = 8 * FFN_WEIGHT_PARTS + 7 + 4 };

// An operation puts this first in a struct of its own, which holds what its two functions need.
typedef struct ffn_call ffn_call;
typedef int64_t ffn_call_sizer(const ffn_call *call);
typedef void ffn_call_checker(ffn_call *call);
typedef void ffn_call_runner(ffn_call *call, char *aligned_workspace);

struct ffn_call {
  ffn_status status;
  ffn_context context;
  const ffn_backend *backend;
  ffn_call_sizer *workspace;  // NULL if it needs none
  ffn_call_runner *run;

  // What stops a run, but not a question about its workspace.
  const char *unset_factor;      // the name of one that would turn the result into zeros
  ffn_call_checker *check_data;  // optional; it may read the operands

  bool has_output;  // else neither function is called
  int region_count;
  ffn_region regions[FFN_MAX_REGIONS];
};

// The size of a struct that ends with `field`.
#define FFN_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

// Checks the context and finds its back end.
void ffn_call_open(ffn_call *call, const ffn_context *context, ffn_call_sizer *workspace, ffn_call_runner *run);

void ffn_call_fail(ffn_call *call, ffn_status status, const char *format, ...) __attribute__((format(printf, 3, 4)));

// Records memory that the call will read or write.
void ffn_call_add_region(ffn_call *call, const ffn_region *region);

// Copies a caller's sized struct, which may be older (from `first_size` bytes) or newer than ours. Zeros on failure.
void ffn_call_read(ffn_call *call, const char *name, const void *given, void *copy, size_t size, size_t first_size);

// The two ways in which a described call ends.
ffn_status ffn_call_workspace(ffn_call *call, size_t *bytes);
ffn_status ffn_call_run(ffn_call *call);
