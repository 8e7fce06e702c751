// The choice among the decoders, at run time.
#pragma once

#include "core/decode.h"
#include "gpu/decoding/gguf.cuh"
#include "gpu/decoding/scales_apart.cuh"

// Calls visit(the product's decoder, constant<its turn>). The decoder must be one that the main loop has.
template <int LOOP, class Visit>
DEVICE void with_decoder(const ffn_staging &staging, Visit visit) {
#define VISIT_DECODER(NAME, FORMAT, columns, turn, zeros, alignment, loops, ...)      \
  case FFN_DECODER_##NAME:                                                            \
    if constexpr (((loops)&LOOP) != 0) return visit(__VA_ARGS__(), constant<turn>()); \
    break;
  switch (staging.decoder) {
    FFN_DECODERS(VISIT_DECODER)
    case FFN_NO_DECODER: break;
  }
  __builtin_unreachable();
}

// What a half's sums must be multiplied by, after its last column.
DEVICE float tensor_scale_of(const ffn_product &p, int32_t expert, int half) {
  if (p.weight[0].format.code != FFN_FORMAT_NVFP4) return 1;
  return ffn_tensor_scale(&p.weight[p.paired ? half : 0], expert) * (1 << nvfp4_decoder::LEFT_EXPONENT);
}

template <int COUNT>
DEVICE void apply_tensor_scales(const ffn_product &p, int32_t expert, float (&sums)[2][COUNT]) {
  if (p.weight[0].format.code != FFN_FORMAT_NVFP4) return;
  UNROLL
  for (int half = 0; half < 2; half++) {
    const float factor = tensor_scale_of(p, expert, half);
    change_each(sums[half], [&](float sum) { return sum * factor; });
  }
}

// For codes that were left small.
template <int COUNT>
DEVICE void undo_smallness(ffn_dtype dtype, float (&sums)[2][COUNT]) {
  UNROLL
  for (int i = 0; i < 2 * COUNT; i++) sums[i / COUNT][i % COUNT] *= 1 << -small_exponent(dtype);
}
