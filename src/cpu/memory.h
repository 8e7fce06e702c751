// Workspaces for calls that bring none.
#pragma once

#include "ffnkit.h"

ffn_status ffn_cpu_allocate(const ffn_context *context, size_t bytes, void **memory);
void ffn_cpu_release(const ffn_context *context, void *memory);
