// The launch of the Hadamard kernels.
#pragma once

#include "core/backend.h"

bool ffn_hadamard_needs_sm80(const ffn_context *context, const ffn_transform *job);
int64_t ffn_hadamard_workspace_bytes(const ffn_context *context, const ffn_transform *job);
ffn_status ffn_run_hadamard(const ffn_context *context, const char *name, const ffn_transform *job, void *workspace);

bool ffn_hadamard_is_aligned(const ffn_transform *job);  // in chunks of 16 bytes

// Whether the kernel for powers of two takes it. That needs no workspace.
bool ffn_hadamard_is_a_power(const ffn_context *context, const ffn_transform *job);
ffn_status ffn_run_hadamard_of_a_power(const ffn_context *context, const char *name, const ffn_transform *job);
