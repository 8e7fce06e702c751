// An operation as a list of steps over one workspace.
//
// The function that lists the steps also takes their memory, and runs both to size the workspace and to use it. So the
// two cannot disagree. What a step may assume of the stream follows from its neighbours, and is filled in here.
#pragma once

#include "core/backend.h"

typedef enum { FFN_STEP_TIDY, FFN_STEP_NARROW, FFN_STEP_SORT, FFN_STEP_PRODUCT, FFN_STEP_MIX } ffn_step_kind;

typedef struct {
  ffn_step_kind kind;
  union {
    ffn_tidying tidying;
    ffn_narrowing narrowing;
    ffn_sorting sorting;
    ffn_product product;
    ffn_mixing mixing;
  };
} ffn_step;

enum { FFN_MAX_STEPS = 6 };  // an expert layer has a sort, two products with a copy of x each, and a mixing

typedef struct {
  const ffn_backend *backend;
  const ffn_context *context;
  uintptr_t workspace;  // 0 while it is being sized
  int64_t taken;        // bytes of it; the products' scratch follows
  int count;
  ffn_step steps[FFN_MAX_STEPS];
} ffn_steps;

void ffn_steps_begin(ffn_steps *list, const ffn_backend *backend, const ffn_context *context, void *workspace);

// Aligned memory that lasts until the last step has ended.
void *ffn_steps_take(ffn_steps *list, int64_t bytes);

// Groups the slots by expert, with a step if the back end's products do not sort so many by themselves.
ffn_groups ffn_steps_group(ffn_steps *list, ffn_choices choices, int64_t tokens, int32_t experts);

// These return the list's copy, which may still be changed. The second's x is the result of the step before it.
ffn_product *ffn_steps_multiply(ffn_steps *list, const ffn_product *product, int64_t first_token, int64_t rows);
ffn_product *ffn_steps_multiply_result(ffn_steps *list, const ffn_product *product);

// The most that those two take for each token, for their copies of x and of the first one's result.
int64_t ffn_steps_copy_bytes(const ffn_product *first, const ffn_product *second);

void ffn_steps_mix(ffn_steps *list, const ffn_mixing *mixing);

int64_t ffn_steps_workspace(const ffn_steps *list);
ffn_status ffn_steps_run(ffn_steps *list);
