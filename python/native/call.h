// One call from Python: its tensors, its output, and its run. As in the library, the first failure sticks and later
// steps do nothing.
#pragma once

#include "tensor.h"

enum { MAX_TENSORS = 16 };

typedef struct {
  view_result state;
  bool wants_gradients;
  bool differentiable;  // an input that needs a gradient makes the call opaque, and is no error
  bool keeps_output;    // the operation may leave parts of the output alone, so a new one starts as zeros
  int count;
  tensor tensors[MAX_TENSORS];  // the first fixes the framework and device
  const char *names[MAX_TENSORS];
  ffn_weight weights[MAX_TENSORS];
  int owned_count;
  PyObject *owned[MAX_TENSORS];

  PyObject *given_out;  // the caller's, if any
  PyObject *written;    // what the library writes: given_out itself where its strides allow
} call;

void call_begin(call *c);
void call_fail(call *c, PyObject *exception, const char *format, ...);

// NULL after a failure. `dimensions` is the number required, or 0 for at least one.
const tensor *call_tensor(call *c, const char *name, PyObject *object, int dimensions);

const tensor *call_indices(call *c, const char *name, PyObject *object, int dimensions);

// An input as rows, copied first if its strides require that.
ffn_matrix call_rows(call *c, const tensor *t);

// Weights are never copied. A bias may be None, which gives NULL.
const ffn_weight *call_weight(call *c, const char *name, PyObject *object);
const ffn_weight *call_bias(call *c, const char *name, PyObject *object);
const ffn_weight *call_expert_weight(call *c, const char *name, PyObject *object);
const ffn_weight *call_expert_bias(call *c, const char *name, PyObject *object);

// Checks or allocates the output, whose shape is that of `like` with `columns` last. `dtype` is a dtype's number, or 0
// for that of `like`. The output may be `in_place` itself, but overlap no other input.
ffn_matrix call_output(call *c, PyObject *out, const tensor *like, int64_t columns, ffn_dtype dtype,
                       const tensor *in_place);

// Runs the operation or, given `workspace_bytes`, asks for the size of its workspace.
typedef ffn_status operation(const ffn_context *context, const void *args, size_t *workspace_bytes);

// Ends the call. Returns the output, NotImplemented if a tensor was opaque, or NULL with an exception.
PyObject *call_finish(call *c, operation *run, const void *args, uint32_t flags);
