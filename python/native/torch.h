// The questions that every call puts to torch. They are asked from C because Python would take a microsecond over them.
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>
#include <stdbool.h>

#include "ffnkit.h"

// Set by torch_connect. It describes a tensor, and knows the current stream.
extern const DLPackExchangeAPI *torch_exchange;

// Takes what it needs from ffnkit._frameworks' adapter. False, with an exception, if this torch lacks something.
bool torch_connect(PyObject *adapter);

// Whether anything watches or transforms this thread's operations; -1 with an exception.
int torch_is_watched(void);
int torch_wants_gradients(void);

// NULL, with no exception, if there is none. The questions below take either.
void *torch_implementation_of(PyObject *tensor);
int torch_requires_grad(PyObject *tensor, void *implementation);

// What DLPack leaves out of a strided tensor.
typedef struct {
  int64_t storage_bytes, storage_offset;  // the offset is in elements
  bool is_negated;                        // lazily, as the imaginary part of a conjugate is
} torch_details;

// False if the tensor has no storage.
bool torch_details_of(PyObject *tensor, void *implementation, torch_details *details);

// A new tensor, which no mode or profiler sees being made. NULL, with no exception, if it must be left to Python.
PyObject *torch_empty_on_cpu(int dimensions, const int64_t *shape, const int64_t *strides, ffn_dtype dtype,
                             void **data);

// 0 if unknown.
int32_t torch_threads(void);
