// A view of a torch tensor or NumPy array.
#pragma once

#include "ffnkit.h"
#include "framework.h"
#include "torch.h"

enum { MAX_DIMENSIONS = 16, BYTES = 0 };  // BYTES is uint8, the dtype of a workspace

// Which dtypes a tensor may have. A part is one of the arrays of a quantised weight.
typedef enum { HOLDS_FLOATS, HOLDS_INDICES, HOLDS_PART } contents;

typedef struct {
  PyObject *object;  // borrowed
  const char *name;
  framework framework;
  contents holds;

  // tensor_view fills in the rest.
  void *data;
  ffn_dtype dtype;
  DLDeviceType dlpack_device;  // of a torch tensor
  ffn_device device;
  int device_index;
  bool writable;
  int dimensions;
  int64_t shape[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];  // in elements
} tensor;

typedef enum {
  VIEWED,
  FAILED,  // with an exception that names the argument
  OPAQUE,  // left to ffnkit._torch: the values are not simply in memory, or something must see the call
} view_result;

// `implementation` is that of a torch tensor.
view_result tensor_view(tensor *t, void *implementation);

// The memory of a tensor of any dtype that the extension made itself.
view_result tensor_address(const framework *f, PyObject *object, void **address);

// Views the tensor as rows of its last dimension. False, with only the sizes set, if its strides do not allow that.
bool tensor_as_matrix(const tensor *t, ffn_matrix *matrix);

bool tensor_is_empty(const tensor *t);
double tensor_elements(const tensor *t);

// From a tensor's lowest byte to beyond its highest.
typedef struct {
  intptr_t begin, end;
} span;
span tensor_span(const tensor *t);

PyObject *shape_tuple(const int64_t *leading, int count, int64_t last);
int64_t element_bytes(ffn_dtype dtype);
