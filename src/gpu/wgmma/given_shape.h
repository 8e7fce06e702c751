// The parts of ffn_run_wgmma, for programs that time or test every shape. Only between the back end's enter and leave.
#pragma once

#include "gpu/wgmma/shape.h"

ffn_wgmma_chip ffn_wgmma_chip_of(const ffn_context *context);
ffn_status ffn_launch_wgmma(const ffn_context *context, const char *name, const ffn_product *product,
                            const ffn_wgmma_chip *chip, ffn_wgmma_shape shape);
