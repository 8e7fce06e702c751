// An operation as a list of steps over one workspace.
//
// The function that lists the steps also takes their memory, and runs both to size the workspace and to use it. So the
// two cannot disagree. What a step may assume of the stream follows from its neighbours, and is filled in here.
#pragma once

#include "core/backend.h"

typedef enum {
  FFN_STEP_NORMALIZE,
  FFN_STEP_TIDY,
  FFN_STEP_NARROW,
  FFN_STEP_ROUTE,
  FFN_STEP_SORT,
  FFN_STEP_PRODUCT,
  FFN_STEP_MIX
} ffn_step_kind;

typedef struct {
  ffn_step_kind kind;
  union {
    ffn_normalizing normalizing;
    ffn_tidying tidying;
    ffn_narrowing narrowing;
    ffn_routing routing;
    ffn_sorting sorting;
    ffn_product product;
    ffn_mixing mixing;
  };
} ffn_step;

// In one stage. The experts' has a sort, two products with a copy of x each, and a mixing.
enum { FFN_MAX_STEPS = 6 };

typedef struct {
  const ffn_backend *backend;
  const ffn_context *context;
  bool runs;  // else the workspace is being sized
  uintptr_t workspace;
  int64_t taken;   // bytes of it; the scratch of the stage's steps follows
  int64_t needed;  // by the stages that have ended
  ffn_status status;
  bool owes_norm;  // to an input that no product has read yet
  ffn_normalizing owed_norm;
  int count;
  ffn_step steps[FFN_MAX_STEPS];
} ffn_steps;

void ffn_steps_begin_sizing(ffn_steps *list, const ffn_backend *backend, const ffn_context *context);
void ffn_steps_begin(ffn_steps *list, const ffn_backend *backend, const ffn_context *context, void *workspace);

// Runs or sizes the steps that are listed, and makes room for more. Later steps may read what these wrote.
void ffn_steps_end_stage(ffn_steps *list);

// Aligned memory that lasts until the last step has ended.
void *ffn_steps_take(ffn_steps *list, int64_t bytes);

// Groups the slots by expert, with a step if the back end's products do not sort so many by themselves.
ffn_groups ffn_steps_group(ffn_steps *list, ffn_choices choices, int64_t tokens, int32_t experts);

// What an operation's products read: a piece of x, and a norm that they have yet to apply.
typedef struct {
  ffn_operand x;
  ffn_norm_view norm;
  bool has_several_readers;
} ffn_input;

// The given tokens of a product's x. If the back end has a step for norms, x is normalised once for all who read it.
ffn_input ffn_steps_input(ffn_steps *list, const ffn_product *product, int64_t first_token, int64_t tokens);

// These return the list's copy, which may still be changed. The second's x is the result of the step before it.
ffn_product *ffn_steps_multiply(ffn_steps *list, const ffn_product *product, const ffn_input *input, int64_t rows);
ffn_product *ffn_steps_multiply_result(ffn_steps *list, const ffn_product *product);

// The most that those take for each token, for copies of x and of the first product's result. `second` may be NULL.
int64_t ffn_steps_copy_bytes(const ffn_product *first, const ffn_product *second);

void ffn_steps_route(ffn_steps *list, const ffn_routing *routing);
void ffn_steps_mix(ffn_steps *list, const ffn_mixing *mixing);
