// GGUF's blocks, defined from their layouts and sharing no code with the kernels.
#pragma once

#include "reference/codes.h"
#include "reference/numbers.h"

// Writes the values of one block: 32 or 256 of them.
void reference_decode_gguf(ffn_dtype format, const uint8_t *block, decoded *out);
