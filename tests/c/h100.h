// For tests of the host's choices, which need no GPU.
#pragma once

#include "gpu/wgmma/cost.h"

static const ffn_wgmma_chip h100 = {1980, 3352320, 232448, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
