#pragma once

#include "core/gating.h"

ffn_status ffn_cpu_gating(const ffn_context *context, const ffn_gating *gating);
