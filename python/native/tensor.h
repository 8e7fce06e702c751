// A view of a torch tensor or NumPy array.
#pragma once

#include "framework.h"

enum { MAX_DIMENSIONS = 16, BYTES = 0 };  // BYTES is the dtype of a workspace

typedef struct {
  PyObject *object;  // borrowed
  framework framework;
  void *data;
  ffn_dtype dtype;
  DLDeviceType dlpack_device;  // of a torch tensor
  ffn_device device;
  int device_index;
  bool holds_indices;  // set before viewing: int32 or int64 is expected, not a floating-point type
  bool writable;
  int dimensions;
  int64_t shape[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];  // in elements
} tensor;

typedef enum {
  VIEWED,
  FAILED,  // with an exception that names the argument
  OPAQUE,  // only torch's dispatcher can take it: its values are not simply in its memory, or torch is tracing
} view_result;

view_result tensor_view(PyObject *object, const char *name, tensor *t);

// The memory of a tensor of any dtype that the extension made itself. False with an exception.
bool tensor_address(const framework *f, PyObject *object, void **address);

// Views the tensor as rows of its last dimension. False if its strides do not allow that.
bool tensor_as_matrix(const tensor *t, ffn_matrix *matrix);

// Whether the spans from their first to their last bytes meet.
bool tensors_may_overlap(const tensor *a, const tensor *b);

// Whether a stride is too short for the dimensions inside it, so that elements may share memory.
bool tensor_overlaps_itself(const tensor *t);

PyObject *shape_tuple(const int64_t *shape, int dimensions);
const char *dtype_name(ffn_dtype dtype);
