// What the extension knows about each type of tensor, learnt from ffnkit._frameworks when it first sees the type.
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>
#include <stdbool.h>

#include "ffnkit.h"

typedef struct {
  bool is_torch;                      // else NumPy
  bool intercepts;                    // a subclass that must be shown every operation on it
  PyObject *adapter;                  // borrowed; it lives as long as the process
  const DLPackExchangeAPI *exchange;  // torch's
} framework;

// Interned attribute names.
#define FOR_EACH_NAME(X) \
  X(__array_struct__)    \
  X(_cdata)              \
  X(contiguous)          \
  X(copy)                \
  X(dtype_of)            \
  X(empty)               \
  X(index_dtype_of)      \
  X(is_neg)              \
  X(mark_written)        \
  X(requires_grad)       \
  X(state)               \
  X(zeros)
#define DECLARE_NAME(name) PyObject *name;
extern struct names { FOR_EACH_NAME(DECLARE_NAME) } names;

// From torch's stable C interface, once a torch tensor has been seen. Each returns 0 for success. A handle is the
// address of a pointer to the tensor's implementation, which Python shows as `_cdata`.
extern struct torch_functions {
  int32_t (*get_num_threads)(uint32_t *threads);
  int32_t (*get_storage_size)(void **handle, int64_t *bytes);
  int32_t (*get_storage_offset)(void **handle, int64_t *elements);
} torch_functions;

bool frameworks_init(void);

// False, with an exception that names the argument, if the object is no tensor.
bool framework_of(PyObject *object, const char *name, framework *result);
