// The decoders of formats whose scales lie apart from their codes, which are swizzled.
#pragma once

#include "formats/floats.h"
#include "gpu/decoding/reader.cuh"

// A word that holds the lane's pair j of a run of bytes, and in which half.
DEVICE uint32_t word_with_pair(const reader &r, int j) {
  if (r.order == BY_FOURS) return r.word_of(r.chunk_of_codes(8, j / 2));
  return read<uint16_t>(r.chunk_of_codes(8, j / 2, 2 * lane_of_four().value()) + j % 2 * 8);
}

DEVICE int half_with_pair(const reader &r, int j) { return r.order == BY_FOURS ? j % 2 : 0; }

// For AS_FRAGMENTS. Calls pair(word j of a run of nibbles), whose byte t is lane t's.
template <class Pair>
DEVICE run_pairs from_each_word(const reader &r, Pair pair) {
  const uint4 words = read<uint4>(r.chunk_of_codes(4, 0));
  return {{pair(words.x), pair(words.y), pair(words.z), pair(words.w)}};
}

// The lane's pairs of a run of nibbles in their natural order, spread.
DEVICE run_pairs read_nibbles(const reader &r) {
  if (r.order == BY_WORDS) return each_pair([&](int j) { return r.word_of(r.chunk_of_codes(4, 0)) >> 4 * j; });
  return from_each_word(
      r, [](uint32_t word) { return spread_nibbles(__byte_perm(word, 0, 0x4440 + lane_of_four().value())); });
}

// Of any of the three types. A branch would cost more, since it keeps a warp from doing anything else meanwhile.
DEVICE float float_scale(const ffn_staging &s, two_terms address) {
  const uint32_t low = read<uint16_t>(address), high = read<uint16_t>(address + two_terms{s.scale_high_bytes});
  const float from_half = from_float16((uint16_t)low);
  const float from_bits = __uint_as_float(__byte_perm(low, high, s.scale_dtype == FFN_FLOAT32 ? 0x5410 : 0x5433));
  return s.scale_dtype == FFN_FLOAT16 ? from_half : from_bits;
}

template <int COLUMNS>
struct float_scales_decoder : usual_decoder {
  static constexpr int GROUP = COLUMNS;

  DEVICE constexpr fit scales_fit(ffn_dtype) { return IF_OF_THAT_TYPE; }
  DEVICE scaling scaling_at(const reader &r) {
    const two_terms address = r.in_group(FFN_SCALES, COLUMNS);
    return {r.scales_fit ? widen(r.dtype, read<uint16_t>(address)) : float_scale(r.staging, address)};
  }
};

template <int COLUMNS, bool ZEROS>
struct int4_decoder : float_scales_decoder<COLUMNS> {
  static constexpr column_order BEST_ORDER = BY_WORDS;
  static constexpr bool HAS_ZEROS = ZEROS, CAN_LEAVE_SMALL = true;
  static constexpr float LARGEST_CODE = 15;

  DEVICE scaling scaling_at(const reader &r) {
    scaling by = float_scales_decoder<COLUMNS>::scaling_at(r);
    if (!ZEROS) return by;
    const uint32_t zero = read<uint8_t>(r.in_group(FFN_ZEROS, COLUMNS)) >> r.row.zero_shift & 15;
    by.zeros = r.small ? small_offset(r.dtype, zero) : in_both_halves(zero);
    return by;
  }

  DEVICE run_pairs codes(const reader &r, scaling by) {
    const uint32_t zeros = ZEROS ? by.zeros : r.small ? small_offset_of_power(r.dtype, 3) : in_both_halves(8);
    if (r.small && r.order == AS_FRAGMENTS)
      return from_each_word(r, [&](uint32_t word) { return r.nibbles.small_pair(r.dtype, word, zeros); });
    const run_pairs nibbles = read_nibbles(r);
    return each_pair([&](int j) {
      if (r.small) return small_nibble_pair(r.dtype, nibbles.at[j / 2 * 2], j % 2 * 4, zeros);
      return unsigned_pair(r.dtype, nibbles.at[j], 15, zeros);
    });
  }
};

template <int COLUMNS, bool MAY_HAVE_ZEROS>
struct int8_decoder : float_scales_decoder<COLUMNS> {
  static constexpr column_order BEST_ORDER = BY_FOURS;
  static constexpr bool HAS_ZEROS = MAY_HAVE_ZEROS, CAN_LEAVE_SMALL = !MAY_HAVE_ZEROS;

  DEVICE constexpr fit scales_fit(ffn_dtype) { return MAY_HAVE_ZEROS ? NEVER : IF_OF_THAT_TYPE; }  // the first is rare

  DEVICE scaling scaling_at(const reader &r) {
    const ffn_staging &s = r.staging;
    scaling by = float_scales_decoder<COLUMNS>::scaling_at(r);
    uint32_t zero = s.zero_offset;
    if (MAY_HAVE_ZEROS && s.part_count > FFN_ZEROS) zero = read<uint8_t>(r.in_group(FFN_ZEROS, COLUMNS));
    by.zeros = byte_pair(r.dtype, in_both_halves(zero), s.zero_offset);
    return by;
  }

  DEVICE run_pairs codes(const reader &r, scaling by) {
    const uint32_t offset = r.staging.code_offset;
    return each_pair([&](int j) {
      const uint32_t spread = spread_bytes(word_with_pair(r, j), half_with_pair(r, j));
      if (CAN_LEAVE_SMALL && r.small) return small_byte_pair(r.dtype, spread ^ in_both_halves(offset ^ 128));
      const uint32_t pair = byte_pair(r.dtype, spread, offset);
      return MAY_HAVE_ZEROS ? subtract_pairs(r.dtype, pair, by.zeros) : pair;
    });
  }
};

template <int COLUMNS>
struct fp8_decoder : float_scales_decoder<COLUMNS> {
  static constexpr column_order BEST_ORDER = BY_FOURS;
  static constexpr bool IS_QUICK_TO_SCALE = true;
  static constexpr float LARGEST_CODE = 448;

  DEVICE ffn_dtype code_dtype(ffn_dtype) { return FFN_FLOAT16; }
  DEVICE constexpr fit scales_fit(ffn_dtype) { return NEVER; }

  DEVICE scaling scaling_at(const reader &r) {
    const two_terms address = r.in_group(FFN_SCALES, COLUMNS);
    const float as_float = float_scale(r.staging, {address.value() & ~1U});
    const uint32_t exponent = read<uint8_t>(address);
    const uint32_t as_e8m0 = max(exponent << 23, 1U << 22) | (exponent + 1) >> 8;  // 0 is subnormal, and 255 NaN
    return {computed_once(r.staging.scale_dtype == FFN_E8M0) ? __uint_as_float(as_e8m0) : as_float};
  }

  DEVICE run_pairs codes(const reader &r, scaling) {
    return each_pair([&](int j) { return e4m3_pair(word_with_pair(r, j), half_with_pair(r, j)); });
  }
};

// Much smaller than they should be: see e2m1_exponent.
DEVICE run_pairs read_e2m1(const reader &r) {
  const run_pairs nibbles = read_nibbles(r);
  return each_pair([&](int j) {
    if (r.order == AS_FRAGMENTS) return tiny_e2m1_pair(r.dtype, nibbles.at[j], 0);
    return tiny_e2m1_pair(r.dtype, nibbles.at[j / 2 * 2], j % 2 * 4);  // which spares a shift
  });
}

struct mxfp4_decoder : usual_decoder {
  static constexpr column_order BEST_ORDER = BY_WORDS;
  static constexpr float LARGEST_CODE = 12;

  DEVICE constexpr fit scales_fit(ffn_dtype dtype) { return dtype == FFN_BFLOAT16 ? ALWAYS : NEVER; }

  DEVICE scaling scaling_at(const reader &r) { return {half_of_e8m0(read<uint8_t>(r.block(GROUP, 1, FFN_SCALES)))}; }

  DEVICE run_pairs codes(const reader &r, scaling) {
    const run_pairs tiny = read_e2m1(r);
    return each_pair([&](int j) { return twice_e2m1_pair(r.dtype, tiny.at[j]); });
  }
};

// A code times its scale has six bits, so it is exact in either type. The tensor's scale follows the whole sum.
struct nvfp4_decoder : usual_decoder {
  static constexpr int GROUP = 128;
  static constexpr column_order BEST_ORDER = BY_WORDS;
  static constexpr bool SCALES_ITSELF = true, IS_QUICK_TO_SCALE = true;
  static constexpr int LEFT_EXPONENT = 8;  // which joins the tensor's scale, so that one multiplication does the rest

  DEVICE scaling scaling_at(const reader &) { return {1}; }

  DEVICE uint32_t factor_of(const reader &r, two_terms sixteen) {
    const uint32_t scale = e4m3_pair(0x101 * read<uint8_t>(r.block(16, 1, FFN_SCALES) + sixteen));
    const uint32_t power = power_of_two_pair(r.dtype, -e2m1_exponent(r.dtype) - LEFT_EXPONENT);
    if (r.dtype == FFN_FLOAT16) return multiply_pairs(r.dtype, scale, power);
    return pair_of(r.dtype, widen(FFN_FLOAT16, scale) * widen(r.dtype, power));
  }

  DEVICE run_pairs codes(const reader &r, scaling) {
    const uint32_t first = factor_of(r, {r.order == BY_WORDS ? threadIdx.x % 4 / 2 : 0});
    const uint32_t second = r.order == BY_WORDS ? first : factor_of(r, {0, 1});
    const run_pairs tiny = read_e2m1(r);
    return each_pair([&](int j) { return multiply_pairs(r.dtype, tiny.at[j], j < 2 ? first : second); });
  }
};

// Its values need float32. Each lane holds one of them, and a shuffle looks a code up.
template <int COLUMNS>
struct nf4_decoder : float_scales_decoder<COLUMNS> {
  static constexpr column_order BEST_ORDER = BY_WORDS;
  static constexpr bool SCALES_ITSELF = true;

  DEVICE constexpr fit scales_fit(ffn_dtype) { return NEVER; }

  DEVICE scaling scaling_at(const reader &r) {
    const float scale = float_scale(r.staging, r.in_group(FFN_SCALES, COLUMNS)),
                shrinking = shrinking_for(r.dtype, scale);
    return {inverse_of_power(shrinking), 0, scale * shrinking};
  }

  DEVICE run_pairs codes(const reader &r, scaling by) {
    const uint8_t own_code = threadIdx.x % 16;
    const float own_value = ffn_decode_nf4(&own_code, 1);
    const auto weight = [&](uint32_t code) { return __shfl_sync(~0U, own_value, code) * by.own_factor; };
    const run_pairs nibbles = read_nibbles(r);
    return each_pair([&](int j) {  // the earlier column of a byte has the higher nibble
      if (r.order == BY_WORDS) return narrow_pair(r.dtype, weight(nibbles.at[j ^ 1]), weight(nibbles.at[j ^ 1] >> 16));
      return narrow_pair(r.dtype, weight(nibbles.at[j] >> 16), weight(nibbles.at[j]));
    });
  }
};
