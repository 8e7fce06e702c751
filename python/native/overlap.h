// Whether tensors of any shape share memory.
#pragma once

#include "tensor.h"

// Whether a byte belongs to both. Views so tangled that a short search cannot tell count as apart.
bool tensors_overlap(const tensor *a, const tensor *b);

// Whether a stride is too short for the dimensions inside it, so that elements may share memory.
bool tensor_overlaps_itself(const tensor *t);
