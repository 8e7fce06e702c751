// One element of a weight whose format is known only at run time.
#pragma once

#include "core/decode.h"
#include "gpu/device/elements.cuh"

// It holds every decoder, so a kernel should have it in one place only.
DEVICE float weight_at(const ffn_weight_view &weight, ffn_place at) {
  const ffn_dtype native = ffn_native_dtype(weight.format);
  return native ? load_element(native, ffn_native_address(native, &weight, at), 0) : ffn_quantized_value(&weight, at);
}
