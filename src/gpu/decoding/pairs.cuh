// Turns small codes into pairs of 16-bit floats, exactly, in a few instructions for each pair.
//
// Codes come "spread": one at bit 0 of a word and one at bit 16, among other bits that are ignored.
#pragma once

#include "formats/numbers.h"
#include "gpu/device/ptx.cuh"

DEVICE constexpr uint32_t in_both_halves(uint32_t bits) { return bits * 0x10001; }

// The two bytes in one half of a word.
DEVICE uint32_t spread_bytes(uint32_t word, int half = 0) { return __byte_perm(word, 0, 0x4140 + 0x202 * half); }

// The two nibbles of a word that holds only one byte.
DEVICE uint32_t spread_nibbles(uint32_t byte) { return byte * 0x1001; }

DEVICE uint32_t pair_of(ffn_dtype dtype, float value) { return narrow_pair(dtype, value, value); }

DEVICE uint32_t exact_pair_of(ffn_dtype dtype, float value) {
  return dtype == FFN_BFLOAT16 ? __byte_perm(__float_as_uint(value), 0, 0x3232) : pair_of(dtype, value);
}

// 128 or 1024, whose last place is 1. A code written into its low bits is added to it.
DEVICE constexpr uint32_t integer_base(ffn_dtype dtype) {
  return in_both_halves(dtype == FFN_BFLOAT16 ? 0x4300 : 0x6400);
}

// The codes under `mask`, less the zero points. Both have at most 7 bits, and the second are spread without other bits.
DEVICE uint32_t unsigned_pair(ffn_dtype dtype, uint32_t spread, uint32_t mask, uint32_t zeros) {
  const uint32_t base = integer_base(dtype);
  return subtract_pairs(dtype, mask_and_flip(spread, in_both_halves(mask), base), base + zeros);
}

// The same for codes whose bits come from two places.
DEVICE uint32_t joined_pair(ffn_dtype dtype, uint32_t low, uint32_t low_mask, uint32_t high, uint32_t high_mask,
                            uint32_t zero) {
  const uint32_t base = integer_base(dtype), with_high = mask_and_flip(high, in_both_halves(high_mask), base);
  return subtract_pairs(dtype, mask_and_flip(low, in_both_halves(low_mask), with_high), base + in_both_halves(zero));
}

// Signed bytes or, with an `offset` of 128, unsigned ones less that. bfloat16 has no room for 8 bits above the base, so
// the highest bit is taken from the other seven.
DEVICE uint32_t byte_pair(ffn_dtype dtype, uint32_t spread, uint32_t offset) {
  const uint32_t base = integer_base(dtype);
  return subtract_pairs(dtype, mask_and_flip(spread, in_both_halves(127), base),
                        mask_and_flip(spread, in_both_halves(128), base + in_both_halves(offset)));
}

// E2M1's fields are those of a much smaller number in either type, subnormals included. This is its exponent.
DEVICE constexpr int e2m1_exponent(ffn_dtype dtype) { return dtype == FFN_BFLOAT16 ? -126 : -14; }

// For codes that are spread `bit` bits higher, 0 or 4.
DEVICE uint32_t tiny_e2m1_pair(ffn_dtype dtype, uint32_t spread, int bit) {
  constexpr int TO_SIGN = 12;
  if (dtype == FFN_BFLOAT16) {  // one multiplication makes two copies of a code, for the magnitude and the sign
    const uint32_t copies = computed_once(spread & in_both_halves(15 << bit)) * ((1 << 6 | 1 << TO_SIGN) >> bit);
    return computed_once(copies) & in_both_halves(0x8000 | 7 << 6);
  }
  return mask_and_flip(spread << 9 - bit, in_both_halves(7 << 9), spread << TO_SIGN - bit & in_both_halves(0x8000));
}

// 2^exponent in both halves.
DEVICE constexpr uint32_t power_of_two_pair(ffn_dtype dtype, int exponent) {
  return in_both_halves(dtype == FFN_BFLOAT16 ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

// A code in the low 8 bits is a subnormal number, or continues their steps. So it needs only a mask, even at bit 4, and
// one multiplication brings it as near to its value as the type can. This is the exponent that is left over.
static __host__ __device__ constexpr int small_exponent(ffn_dtype dtype) { return dtype == FFN_BFLOAT16 ? -6 : -9; }

DEVICE constexpr uint32_t largest_power_pair(ffn_dtype dtype, int less = 0) {
  return power_of_two_pair(dtype, (dtype == FFN_BFLOAT16 ? 127 : 15) - less);
}

// Minus a zero point, at that size.
DEVICE uint32_t small_offset(ffn_dtype dtype, uint32_t zero) {
  return multiply_pairs(dtype, in_both_halves(zero), largest_power_pair(dtype) | in_both_halves(0x8000));
}

DEVICE constexpr uint32_t small_offset_of_power(ffn_dtype dtype, int exponent) {
  return power_of_two_pair(dtype, exponent + small_exponent(dtype)) | in_both_halves(0x8000);
}

// Nibbles that are spread `bit` bits higher, 0 or 4, plus the offset.
DEVICE uint32_t small_nibble_pair(ffn_dtype dtype, uint32_t spread, int bit, uint32_t offset) {
  return multiply_add_pairs(dtype, spread & in_both_halves(15 << bit), largest_power_pair(dtype, bit), offset);
}

// The same for the two nibbles of byte t of a word, in lane t of four. Its constants would be made anew for each step.
struct nibble_reader {
  uint32_t selector = 0, powers = 0;

  nibble_reader() = default;
  __device__ explicit nibble_reader(ffn_dtype dtype) : selector(kept_in_register(0x1111 * (threadIdx.x % 4))) {
    const uint32_t zero = selector >> 16;  // which is not known to be the same in every lane
    powers = kept_in_register((largest_power_pair(dtype) & 0xffff | largest_power_pair(dtype, 4) << 16) + zero);
  }

  __device__ uint32_t small_pair(ffn_dtype dtype, uint32_t word, uint32_t offset) const {
    return multiply_add_pairs(dtype, select_bytes(word, selector) & 0x00f0000f, powers, offset);
  }
};

// Unsigned bytes, spread without other bits, less 128.
DEVICE uint32_t small_byte_pair(ffn_dtype dtype, uint32_t spread) {
  return multiply_add_pairs(dtype, spread, largest_power_pair(dtype), small_offset_of_power(dtype, 7));
}

// As in formats/numbers.h, E2M1 is taken twice and E8M0 by half.
DEVICE uint32_t twice_e2m1_pair(ffn_dtype dtype, uint32_t tiny) {
  return multiply_pairs(dtype, tiny, power_of_two_pair(dtype, 1 - e2m1_exponent(dtype)));
}

DEVICE float half_of_e8m0(int byte) {
  return __int_as_float(max((byte - 1) * (1 << 23), (byte + 1) * (1 << 21)));  // the second is subnormal
}

// The two E4M3 bytes in one half of a word, in float16.
DEVICE uint32_t e4m3_pair(uint32_t word, int half = 0) {
#if __CUDA_ARCH__ >= 890
  return convert_e4m3_pair(word, half);
#else  // see ffn_widen_e4m3
  const uint32_t spread = __byte_perm(word, 0, 0x1404 + 0x2020 * half),
                 magnitudes = spread >> 1 & in_both_halves(0x3f80);
  const uint32_t nans = magnitudes + in_both_halves(0x80) & in_both_halves(0x4000);
  const uint32_t small = spread & in_both_halves(0x8000) | magnitudes | nans;
  return multiply_pairs(FFN_FLOAT16, small, power_of_two_pair(FFN_FLOAT16, 8));
#endif
}

// A power of two, at most 1, that brings weights of at most `reach` into the range of the type.
DEVICE float shrinking_for(ffn_dtype dtype, float reach) {
  if (dtype == FFN_BFLOAT16) return 1;
  constexpr uint32_t ONE = 127U << 23, LARGEST = (127U + 14) << 23;
  return __uint_as_float(min(ONE + LARGEST - (__float_as_uint(reach) & 0x7f800000), ONE));
}

DEVICE float inverse_of_power(float power_of_two) {
  return __uint_as_float((254U << 23) - __float_as_uint(power_of_two));
}
