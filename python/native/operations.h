// The table of operations.
#pragma once

#include "arguments.h"

typedef struct {
  const char *name;
  size_t args_size;
  runner *run;
  // Adds the outputs, and whatever else the table cannot say.
  void (*complete)(call *c, values *read, PyObject *out);
  bool takes_out;  // after its arguments
  // In the order of the torch schema, on which exported programs depend.
  argument arguments[MAX_ARGUMENTS];
} operation;

// NULL past the last.
const operation *operation_at(int index);
