// What the extension knows about each type of tensor, learnt from ffnkit._frameworks when it first sees the type.
#pragma once

#include <Python.h>
#include <stdbool.h>

typedef struct {
  bool is_torch;      // else NumPy
  bool intercepts;    // a subclass that must be shown every operation on it
  PyObject *adapter;  // borrowed; it lives as long as the process
} framework;

// Interned attribute names.
#define FOR_EACH_NAME(X) \
  X(__array_struct__)    \
  X(contiguous)          \
  X(copy)                \
  X(dtype_of)            \
  X(empty) X(index_dtype_of) X(layout) X(mark_written) X(new_empty) X(part_dtype_of) X(parts) X(zeros)
#define DECLARE_NAME(name) PyObject *name;
extern struct names { FOR_EACH_NAME(DECLARE_NAME) } names;

bool frameworks_init(void);

// False, with an exception that names the argument, if the object is no tensor.
bool framework_of(PyObject *object, const char *name, framework *result);
