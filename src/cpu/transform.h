#pragma once

#include "core/backend.h"

int64_t ffn_cpu_transform_workspace(const ffn_context *context, const ffn_transform *job);
ffn_status ffn_cpu_transform(const ffn_context *context, const ffn_transform *job, void *workspace);
