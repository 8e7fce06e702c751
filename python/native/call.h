// One call from Python: its tensors, its outputs, and its run. As in the library, the first failure sticks and later
// steps do nothing. Nothing large is allocated or copied until the library has accepted the shapes.
#pragma once

#include "tensor.h"

// Those of moe_block, which has the most. Its tensors are the parts of 8 weights, 7 biases and gains, x, the residual
// and `out`.
enum {
  MAX_ARGUMENTS = 29,
  PACKED_PARTS = 6,
  MAX_WEIGHTS = 8 + 7,
  MAX_TENSORS = 8 * PACKED_PARTS + 7 + 3,
  MAX_OUTPUTS = 2
};

typedef struct {
  ffn_matrix *matrix;
  const tensor *like;  // it has the same leading dimensions
  PyObject *given;     // the caller's, if any
  PyObject *written;   // what the library writes: `given` itself where its strides allow
} output;

typedef struct {
  view_result state;
  bool dispatched;  // torch's dispatcher has already shown the call to all that watch or intercept
  bool wants_gradients;
  bool keeps_output;  // the operation may leave parts of the output alone, so a new one starts as zeros

  int count;
  tensor tensors[MAX_TENSORS];  // the first fixes the framework and device
  char part_names[MAX_TENSORS][32];
  ffn_matrix *awaits_copy[MAX_TENSORS];  // set for a tensor whose strides make no matrix
  bool has_copies;
  uint64_t may_be_output;  // a bit for each tensor
  int weight_count;
  ffn_weight weights[MAX_WEIGHTS];

  int output_count;
  output outputs[MAX_OUTPUTS];
  int owned_count;
  PyObject *owned[MAX_TENSORS + MAX_OUTPUTS + 2];  // copies, outputs, the workspace and tuples
} call;

void call_begin(call *c, bool dispatched);
void call_fail(call *c, PyObject *exception, const char *format, ...);

// Keeps a new reference until the call ends, or takes NULL for a failure.
PyObject *call_keep(call *c, PyObject *object);

// NULL after a failure. `dimensions` is the number required, or 0 for at least one.
const tensor *call_tensor(call *c, const char *name, PyObject *object, int dimensions);

const tensor *call_indices(call *c, const char *name, PyObject *object, int dimensions);
const tensor *call_part(call *c, const char *name, const char *suffix, PyObject *object, int dimensions);
void call_expect_dimensions(call *c, const tensor *t, int dimensions);

// An input as rows. If its strides require a copy, call_finish fills in the matrix's data.
void call_rows(call *c, const tensor *t, ffn_matrix *matrix);

// Weights are never copied. They have 2 dimensions, or 3 with experts. A bias may be None, which gives NULL.
const ffn_weight *call_weight(call *c, const char *name, PyObject *object, int dimensions);
const ffn_weight *call_bias(call *c, const char *name, PyObject *object);
const ffn_weight *call_expert_bias(call *c, const char *name, PyObject *object);

// The output may be this input itself. It may overlap no other.
void call_allow_in_place(call *c, const tensor *t);

// Checks an output, or has call_finish allocate it. Its shape is that of `like` with `columns` last. `dtype` is a
// dtype's number, or 0 for that of `like`.
void call_output(call *c, PyObject *out, const tensor *like, int64_t columns, ffn_dtype dtype, ffn_matrix *matrix);

// Runs the operation or, given `workspace_bytes`, asks for the size of its workspace.
typedef ffn_status runner(const ffn_context *context, const void *args, size_t *workspace_bytes);

// Ends the call. Returns None, the output or a tuple of them, NotImplemented if it is opaque, or NULL with an
// exception.
PyObject *call_finish(call *c, runner *run, const void *args, uint32_t flags);
