// The parts of ffn_run_wgmma, for the kernel's other plans and for programs that time or test every shape. Only between
// the back end's enter and leave.
#pragma once

#include "gpu/runtime/launch.h"
#include "gpu/wgmma/shape.h"

ffn_wgmma_chip ffn_wgmma_chip_of(const ffn_context *context);
ffn_status ffn_launch_wgmma(const ffn_context *context, const char *name, const ffn_product *product,
                            const ffn_wgmma_chip *chip, ffn_wgmma_shape shape, void *workspace);

// What follows from a shape whatever the weights are. The plan lacks its maps and its lead.
void ffn_begin_wgmma_plan(const ffn_product *p, const ffn_wgmma_shape *shape, ffn_wgmma_plan *plan);
ffn_gpu_launch ffn_wgmma_launch_of(const char *name, const void *kernel, const ffn_product *p,
                                   const ffn_wgmma_chip *chip, const ffn_wgmma_shape *shape);
