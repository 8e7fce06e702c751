// Integer formats whose scales lie elsewhere. These give q less the usual zero point, and read zero points the same
// way.
#pragma once

#include "formats/numbers.h"

FFN_INLINE float ffn_decode_int4(const uint8_t *pack, int i) { return (float)(ffn_field(pack, 4, i) - 8); }
FFN_INLINE float ffn_decode_int8(const uint8_t *pack, int i) { return (float)ffn_signed_byte(pack[i]); }
FFN_INLINE float ffn_decode_int8_packed(const uint8_t *pack, int i) { return (float)(pack[i] - 128); }
FFN_INLINE float ffn_decode_gptq(const uint8_t *pack, int i) { return ffn_decode_int4(pack, i); }
FFN_INLINE float ffn_decode_gptq_v2(const uint8_t *pack, int i) { return ffn_decode_int4(pack, i); }
FFN_INLINE float ffn_decode_awq(const uint8_t *pack, int i) { return ffn_decode_int4(pack, i / 2 + i % 2 * 4); }

// The ones were taken from the whole word, so a zero point of 0 has borrowed from the next.
FFN_INLINE float ffn_decode_gptq_zero(const uint8_t *word, int i) {
  return (float)((int)((ffn_read_32(word) + 0x11111111U) >> 4 * i & 15) - 8);
}
