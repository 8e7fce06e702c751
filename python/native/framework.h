// What the extension knows about each type of tensor, learnt from ffnkit._frameworks when it first sees the type.
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>
#include <stdbool.h>

#include "ffnkit.h"

// The values of `kind` in ffnkit._frameworks.
typedef enum { FRAMEWORK_NUMPY, FRAMEWORK_TORCH, FRAMEWORK_TORCH_SUBCLASS } framework_kind;

typedef struct {
  framework_kind kind;
  PyObject *adapter;                  // borrowed; it lives as long as the process
  const DLPackExchangeAPI *exchange;  // NULL before torch 2.10
} framework;

// Interned attribute names.
#define FOR_EACH_NAME(X) \
  X(__array_struct__)    \
  X(contiguous)          \
  X(copy)                \
  X(index_dtype_of)      \
  X(zeros)               \
  X(dtype_of)            \
  X(empty) X(export) X(is_neg) X(is_watched) X(wants_gradients) X(mark_written) X(requires_grad) X(stream) X(threads)
#define DECLARE_NAME(name) PyObject *name;
extern struct names { FOR_EACH_NAME(DECLARE_NAME) } names;

bool frameworks_init(void);

// False, with an exception that names the argument, if the object is no tensor.
bool framework_of(PyObject *object, const char *name, framework *result);

// Has a CPU call use torch's threads. False with an exception.
bool use_torch_threads(const framework *torch, ffn_context *context);
