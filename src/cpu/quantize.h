#pragma once

#include "core/encoding.h"

// Writes nothing unless the format can hold every value.
ffn_status ffn_cpu_quantize(const ffn_context *context, const ffn_encoding *job);
