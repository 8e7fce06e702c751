#pragma once

#include "core/backend.h"

ffn_status ffn_cpu_sort(const ffn_context *context, const ffn_sorting *job);
