// Decoded weights as operands of the tensor cores, for main loops with too many sums to scale those instead. Each is
// the weight rounded once to the type of x.
#pragma once

#include "gpu/decoding/decoders.cuh"

// What a lane's two rows in one half have been multiplied by, if their weights would exceed the range of float16. While
// such weights are added to the sums, the sums must be shrunk alike.
struct shrinkage {
  float of_row[2] = {1, 1};

  template <int COUNT>
  __device__ __forceinline__ void change(ffn_dtype dtype, float (&sums)[COUNT], shrinkage to) {
    if (dtype != FFN_FLOAT16) return;
    const bool differs = of_row[0] != to.of_row[0] || of_row[1] != to.of_row[1];
    if (__builtin_expect(!__any_sync(~0U, differs), true)) return;
    UNROLL
    for (int i = 0; i < COUNT; i++) sums[i] *= to.of_row[i / 2 % 2] * inverse_of_power(of_row[i / 2 % 2]);
    *this = to;
  }
};

// RUNS of a lane's two rows in one half.
template <int RUNS>
struct decoded_half {
  run_pairs runs[2][RUNS];
  shrinkage shrinking;

  // For 16 inputs.
  __device__ uint4 fragment(int step) const {
    const uint32_t *low = &runs[0][step / 2].at[step % 2 * 2], *high = &runs[1][step / 2].at[step % 2 * 2];
    return {low[0], high[0], low[1], high[1]};
  }
};

template <class Decoder>
DEVICE uint32_t scaled_pair(ffn_dtype dtype, bool scales_fit, uint32_t codes, scaling by) {
  if (scales_fit) return multiply_pairs(dtype, codes, exact_pair_of(dtype, by.scale));
  const float2 wide = widen_pair(Decoder::code_dtype(dtype), codes);
  if (!Decoder::HAS_MINIMUM) return narrow_pair(dtype, wide.x * by.scale, wide.y * by.scale);
  return narrow_pair(dtype, fmaf(wide.x, by.scale, -by.minimum), fmaf(wide.y, by.scale, -by.minimum));
}

// Turns a row's codes into its weights. Returns its shrinking.
template <class Decoder, int RUNS, int GROUPS>
DEVICE float scale_row(ffn_dtype dtype, bool scales_fit, const scaling (&by)[GROUPS], run_pairs (&runs)[RUNS]) {
  if constexpr (Decoder::SCALES_ITSELF) {
    static_assert(GROUPS == 1, "the runs share one shrinking");
    return inverse_of_power(by[0].scale);
  }
  float reach = 0;
  UNROLL
  for (int i = 0; i < GROUPS; i++) {
    const float largest = fabsf(by[i].scale) * Decoder::LARGEST_CODE;
    reach = fmaxf(reach, Decoder::HAS_MINIMUM ? largest + fabsf(by[i].minimum) : largest);
  }
  const float shrinking = shrinking_for(dtype, reach);
  UNROLL
  for (int j = 0; j < 4 * RUNS; j++) {
    const scaling own = by[8 * j / Decoder::GROUP];
    uint32_t &pair = runs[j / 4].at[j % 4];
    pair = scaled_pair<Decoder>(dtype, scales_fit, pair, {own.scale * shrinking, own.minimum * shrinking});
  }
  return shrinking;
}

// A decoder, for a type of x and for scales that are exact in it or not.
template <ffn_dtype DTYPE, class Decoder, bool SCALES_FIT>
struct scaling_decoder {
  static constexpr bool IS_QUICK = SCALES_FIT || Decoder::IS_QUICK_TO_SCALE;
  // bfloat16 has the range to leave the weights small too, and make up for it in the sums.
  static constexpr bool SMALL = Decoder::CAN_LEAVE_SMALL && SCALES_FIT && DTYPE == FFN_BFLOAT16;
  static constexpr float FACTOR_OF_SUMS = SMALL ? 1 << -small_exponent(DTYPE) : 1;

  nibble_reader nibbles = SMALL ? nibble_reader(DTYPE) : nibble_reader();

  // The runs from `column`, which is a multiple of their length.
  template <int RUNS>
  __device__ __forceinline__ decoded_half<RUNS> decode(const ffn_staging &s, const staged_rows &rows, int half,
                                                       uint32_t column) const {
    decoded_half<RUNS> decoded;
    UNROLL
    for (int i = 0; i < 2; i++) {
      const auto at = [&](uint32_t offset) INLINED -> reader {
        return {s,      DTYPE,  AS_FRAGMENTS, SCALES_FIT, SMALL, 2 * half + i, rows.at[2 * half + i],
                column, offset, nibbles};
      };
      scaling by[(RUNS * FFN_RUN + Decoder::GROUP - 1) / Decoder::GROUP];
      UNROLL
      for (int group = 0; group < FFN_COUNT(by); group++) by[group] = Decoder::scaling_at(at(group * Decoder::GROUP));
      UNROLL
      for (int run = 0; run < RUNS; run++)
        decoded.runs[i][run] = Decoder::codes(at(run * FFN_RUN), by[run * FFN_RUN / Decoder::GROUP]);
      decoded.shrinking.of_row[i] = scale_row<Decoder>(DTYPE, SCALES_FIT, by, decoded.runs[i]);
    }
    return decoded;
  }
};

// Calls visit(the product's scaling_decoder).
template <ffn_dtype DTYPE, int LOOP, class Visit>
DEVICE void with_scaling_decoder(const ffn_staging &s, Visit visit) {
  with_decoder<LOOP>(s, [&](auto decoder, auto) INLINED {
    using Decoder = decltype(decoder);
    constexpr fit FIT = Decoder::scales_fit(DTYPE);
    if constexpr (FIT != NEVER)
      if (FIT == ALWAYS || s.scale_dtype == DTYPE) return visit(scaling_decoder<DTYPE, Decoder, true>());
    if constexpr (FIT != ALWAYS) visit(scaling_decoder<DTYPE, Decoder, false>());
  });
}
