// Reads a quantised weight, which is an ffnkit._packed.Packed.
#pragma once

#include "call.h"

// The module's function by which Python names that class.
PyObject *set_packed_type(PyObject *module, PyObject *type);

bool is_packed(PyObject *object);

// NULL after a failure. `dimensions` is that of the logical shape, or 0 for either.
const ffn_weight *call_packed(call *c, const char *name, PyObject *object, int dimensions);
