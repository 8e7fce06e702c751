// The decoders of GGUF's blocks, which formats/gguf.h describes. Its fields are spread so that neighbouring columns lie
// in neighbouring bytes, which is the order of the tensor cores' fragments.
#pragma once

#include "formats/gguf.h"
#include "gpu/decoding/reader.cuh"

DEVICE float float16_at(two_terms address) { return from_float16(read<uint16_t>(address)); }

// The lane's pair j of 32 bytes, spread.
DEVICE uint32_t two_bytes(two_terms address, int j) {
  return spread_bytes(read<uint16_t>(address + lane_of_four() * 2 + 8 * j));
}

// The same in either order, for which they must start on a chunk.
DEVICE uint32_t two_bytes_in_order(const reader &r, two_terms address, int j) {
  if (r.order == AS_FRAGMENTS) return two_bytes(address, j);
  return spread_bytes(r.word_of(address + j / 2 * FFN_CHUNK_BYTES), j % 2);
}

// The same of the 32 nibbles in 16 bytes.
DEVICE uint32_t two_nibbles(two_terms address, int j) { return two_bytes(address, j % 2) >> j / 2 * 4; }

// The same of a block's 256 fields of so many bits, which are spread over runs of 32 bytes.
DEVICE uint32_t two_fields(const reader &r, two_terms address, int bits, int j, int to_bit = 0) {
  const int in_a_byte = 8 / bits;
  return two_bytes_in_order(r, address + r.digit(32 * in_a_byte, bits) * 32, j) << to_bit >>
         bits * r.digit(32, in_a_byte).value();
}

// Each lane holds one of IQ4's values, and a shuffle looks a code up.
DEVICE run_pairs iq4_pairs(const reader &r, two_terms nibbles) {
  const uint32_t own_value = pair_of(r.dtype, ffn_iq4_value(threadIdx.x % 16));
  return each_pair([&](int j) {
    const uint32_t codes = two_nibbles(nibbles, j);
    return __byte_perm(__shfl_sync(~0U, own_value, codes), __shfl_sync(~0U, own_value, codes >> 16), 0x5410);
  });
}

// ---- Blocks of 32 ----

template <int BYTES, bool OFFSET = false>
struct block_of_32_decoder : usual_decoder {
  static constexpr bool HAS_MINIMUM = OFFSET;
  static constexpr int HEAD_BYTES = OFFSET ? 4 : 2;

  DEVICE constexpr fit scales_fit(ffn_dtype dtype) { return dtype == FFN_FLOAT16 && !OFFSET ? ALWAYS : NEVER; }
  DEVICE two_terms body(const reader &r) { return r.block(32, BYTES) + HEAD_BYTES; }

  DEVICE scaling scaling_at(const reader &r) {
    return {float16_at(r.block(32, BYTES)), OFFSET ? -float16_at(r.block(32, BYTES) + 2) : 0};
  }
};

// Q4_0, or with an offset Q4_1.
template <bool OFFSET>
struct q4_decoder : block_of_32_decoder<OFFSET ? 20 : 18, OFFSET> {
  static constexpr bool CAN_LEAVE_SMALL = !OFFSET;

  DEVICE run_pairs codes(const reader &r, scaling) {
    const two_terms body = q4_decoder::body(r);
    return each_pair([&](int j) {
      if (CAN_LEAVE_SMALL && r.small)
        return small_nibble_pair(r.dtype, two_bytes(body, j % 2), j / 2 * 4, small_offset_of_power(r.dtype, 3));
      return unsigned_pair(r.dtype, two_nibbles(body, j), 15, in_both_halves(OFFSET ? 0 : 8));
    });
  }
};

template <bool OFFSET>
struct q5_decoder : block_of_32_decoder<OFFSET ? 24 : 22, OFFSET> {
  DEVICE run_pairs codes(const reader &r, scaling) {
    const two_terms body = q5_decoder::body(r);
    return each_pair([&](int j) {
      const uint32_t fifth_bits = (read<uint8_t>(body + j) >> 2 * lane_of_four().value()) * (1 << 4 | 1 << 19);
      return joined_pair(r.dtype, two_nibbles(body + 4, j), 15, fifth_bits, 16, OFFSET ? 0 : 16);
    });
  }
};

struct q8_0_decoder : block_of_32_decoder<34> {
  static constexpr bool CAN_LEAVE_SMALL = true;

  DEVICE run_pairs codes(const reader &r, scaling) {
    return each_pair([&](int j) {
      const uint32_t spread = two_bytes(body(r), j);
      return r.small ? small_byte_pair(r.dtype, spread ^ in_both_halves(128)) : byte_pair(r.dtype, spread, 0);
    });
  }
};

struct iq4_nl_decoder : block_of_32_decoder<18> {
  DEVICE run_pairs codes(const reader &r, scaling) { return iq4_pairs(r, body(r)); }
};

// Its blocks have an odd length, so it reads single bytes.
struct gguf_mxfp4_decoder : usual_decoder {
  static constexpr float LARGEST_CODE = 12;

  DEVICE constexpr fit scales_fit(ffn_dtype dtype) { return dtype == FFN_BFLOAT16 ? ALWAYS : NEVER; }
  DEVICE scaling scaling_at(const reader &r) { return {half_of_e8m0(read<uint8_t>(r.block(32, 17)))}; }

  DEVICE run_pairs codes(const reader &r, scaling) {
    return each_pair([&](int j) {
      const two_terms own = r.block(32, 17) + 1 + lane_of_four() * 2 + j % 2 * 8;
      const uint32_t bytes = read<uint8_t>(own) | read<uint8_t>(own + 1) << 16;
      return twice_e2m1_pair(r.dtype, tiny_e2m1_pair(r.dtype, bytes, j / 2 * 4));
    });
  }
};

// ---- Blocks of 256 ----

template <int BYTES, int COLUMNS>
struct block_of_256_decoder : usual_decoder {
  static constexpr int GROUP = COLUMNS;

  DEVICE two_terms block(const reader &r) { return r.block(256, BYTES); }
};

struct q2_k_decoder : block_of_256_decoder<84, 16> {
  static constexpr bool HAS_MINIMUM = true;

  DEVICE scaling scaling_at(const reader &r) {
    const uint32_t factors = read<uint8_t>(block(r) + r.digit(16, 16));
    return {float16_at(block(r) + 80) * (float)(factors & 15), float16_at(block(r) + 82) * (float)(factors >> 4)};
  }

  DEVICE run_pairs codes(const reader &r, scaling) {
    return each_pair([&](int j) { return unsigned_pair(r.dtype, two_fields(r, block(r) + 16, 2, j), 3, 0); });
  }
};

struct q3_k_decoder : block_of_256_decoder<110, 16> {
  DEVICE scaling scaling_at(const reader &r) {
    const int low = read<uint8_t>(block(r) + 96 + r.digit(16, 8)) >> 4 * r.digit(128, 2).value() & 15;
    const int high = read<uint8_t>(block(r) + 104 + r.digit(16, 4)) >> 2 * r.digit(64, 4).value() & 3;
    return {float16_at(block(r) + 108) * (float)(16 * high + low - 32)};
  }

  DEVICE run_pairs codes(const reader &r, scaling) {
    return each_pair([&](int j) {
      return joined_pair(r.dtype, two_fields(r, block(r) + 32, 2, j), 3, two_fields(r, block(r), 1, j, 2), 4, 4);
    });
  }
};

// Q4_K and Q5_K.
template <int BYTES>
struct six_bit_factors_decoder : block_of_256_decoder<BYTES, 32> {
  static constexpr column_order BEST_ORDER = BY_FOURS;
  static constexpr bool HAS_MINIMUM = true;

  // Four groups' factors are put together at once, and become floats by way of the last place of 2^23.
  DEVICE float times_factor(const reader &r, float value, uint32_t bytes, uint32_t nibbles) {
    const uint32_t of_last_four = mask_and_flip(nibbles, 0x0f0f0f0f, bytes >> 2 & 0x30303030);
    const uint32_t factors = computed_once(r.digit(128, 2).value() ? of_last_four : bytes & 0x3f3f3f3f);
    const uint32_t above_base = __byte_perm(factors, __float_as_uint(0x1p23F), 0x7440 + r.digit(32, 4).value());
    return fmaf(__uint_as_float(above_base), value, value * -0x1p23F);
  }

  DEVICE scaling scaling_at(const reader &r) {
    const uint4 head = read<uint4>(r.block(256, BYTES));
    const float2 of_block = widen_pair(FFN_FLOAT16, head.x);
    return {times_factor(r, of_block.x, head.y, head.w), times_factor(r, of_block.y, head.z, head.w >> 4)};
  }
};

struct q4_k_decoder : six_bit_factors_decoder<144> {
  static constexpr bool CAN_LEAVE_SMALL = true;

  DEVICE run_pairs codes(const reader &r, scaling) {
    return each_pair([&](int j) {
      if (!r.small) return unsigned_pair(r.dtype, two_fields(r, block(r) + 16, 4, j), 15, 0);
      const uint32_t bytes = two_bytes_in_order(r, block(r) + 16 + r.digit(64, 4) * 32, j);
      return small_nibble_pair(r.dtype, bytes, 4 * r.digit(32, 2).value(), 0);
    });
  }
};

struct q5_k_decoder : six_bit_factors_decoder<176> {
  DEVICE run_pairs codes(const reader &r, scaling) {
    return each_pair([&](int j) {
      return joined_pair(r.dtype, two_fields(r, block(r) + 48, 4, j), 15, two_fields(r, block(r) + 16, 1, j, 4), 16, 0);
    });
  }
};

struct q6_k_decoder : block_of_256_decoder<210, 16> {
  DEVICE scaling scaling_at(const reader &r) {
    return {float16_at(block(r) + 208) * (float)read<int8_t>(block(r) + 192 + r.digit(16, 16))};
  }

  DEVICE run_pairs codes(const reader &r, scaling) {
    const two_terms low_bytes = block(r) + r.digit(128, 2) * 64 + r.digit(32, 2) * 32;  // in runs of 64
    return each_pair([&](int j) {
      const uint32_t low = two_bytes(low_bytes, j) >> 4 * r.digit(64, 2).value();
      return joined_pair(r.dtype, low, 15, two_fields(r, block(r) + 128, 2, j, 4), 48, 32);
    });
  }
};

struct iq4_xs_decoder : block_of_256_decoder<136, 32> {
  DEVICE scaling scaling_at(const reader &r) {
    const int low = read<uint8_t>(block(r) + 4 + r.digit(64, 4)) >> 4 * r.digit(32, 2).value() & 15;
    const int high = read<uint16_t>(block(r) + 2) >> 2 * r.digit(32, 8).value() & 3;
    return {float16_at(block(r)) * (float)(16 * high + low - 32)};
  }

  DEVICE run_pairs codes(const reader &r, scaling) { return iq4_pairs(r, block(r) + 8 + r.digit(32, 8) * 16); }
};
