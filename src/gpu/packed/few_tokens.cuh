// The packed kernel's main loop for up to 16 tokens. There are so few sums that it is cheaper to scale them, after each
// group, than the weights. So the tensor cores multiply the codes themselves.
#pragma once

#include "gpu/packed/kernel.cuh"

// The lane's inputs of one run of eight tokens, in the decoder's order.
DEVICE run_pairs load_x(const warp_share &share, packed_stage stage, column_order order, int octet, const reader &r) {
  const int lane = threadIdx.x % WARP;
  const two_terms column = r.digit(1) * FFN_OPERAND_BYTES;
  if (order == AS_FRAGMENTS) {
    const uint32_t row = share.x_row(stage, octet, lane % 8) + lane / 8 * FFN_CHUNK_BYTES;
    const uint4 x = load_matrices(computed_once(row + column.variable) + column.known);
    return {{x.x, x.y, x.z, x.w}};
  }
  const two_terms run = two_terms{share.x_row(stage, octet, lane / 4)} + column;
  if (order == BY_FOURS) {
    const uint2 low = read<uint2>(run + lane_of_four() * 8), high = read<uint2>(run + lane_of_four() * 8 + 32);
    return {{low.x, low.y, high.x, high.y}};
  }
  const uint4 x = read<uint4>(run + lane_of_four() * FFN_CHUNK_BYTES);
  return {{__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
           __byte_perm(x.y, x.w, 0x7632)}};
}

template <class Decoder>
DEVICE run_pairs codes_in_type_of_x(const reader &r, scaling by) {
  const run_pairs codes = Decoder::codes(r, by);
  if (Decoder::code_dtype(r.dtype) == r.dtype) return codes;
  return each_pair([&](int j) {
    const float2 wide = widen_pair(Decoder::code_dtype(r.dtype), codes.at[j]);
    return narrow_pair(r.dtype, wide.x, wide.y);
  });
}

// The sums of one group, of codes times x and, for the minimum, of x alone.
template <ffn_dtype DTYPE, class Decoder, int OCTETS>
struct group_sums {
  float products[2][OCTETS][4] = {}, inputs[OCTETS][4] = {};

  __device__ void add(const run_pairs (&codes)[4], const run_pairs (&x)[OCTETS], int step) {
    const int j = 2 * step;
    const uint32_t ones = power_of_two_pair(DTYPE, Decoder::CAN_LEAVE_SMALL ? small_exponent(DTYPE) : 0);
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const uint32_t *low = codes[2 * half].at + j, *high = codes[2 * half + 1].at + j;
        multiply_16x8<DTYPE>(products[half][octet], {low[0], high[0], low[1], high[1]}, x[octet].at[j],
                             x[octet].at[j + 1]);
      }
      if (Decoder::HAS_MINIMUM)
        multiply_16x8<DTYPE>(inputs[octet], {ones, ones, ones, ones}, x[octet].at[j], x[octet].at[j + 1]);
    }
  }

  // Those of the lane's row i.
  template <int COUNT>
  __device__ void scale_into(float (&sums)[2][COUNT], int i, scaling by) const {
    UNROLL
    for (int token = 0; token < 2 * OCTETS; token++) {
      const int octet = token / 2, own = i % 2 * 2 + token % 2;
      float &sum = sums[i / 2][4 * octet + own];
      sum = fmaf(products[i / 2][octet][own], by.scale, sum);
      if (Decoder::HAS_MINIMUM) sum = fmaf(inputs[octet][own], -by.minimum, sum);
    }
  }
};

// The four lanes that share rows work out the scaling of one each, and hand it to the others.
template <class Decoder>
DEVICE scaling scaling_of_row(scaling own, int i) {
  scaling by = {__shfl_sync(~0U, own.scale, i, 4)};
  if (Decoder::HAS_MINIMUM) by.minimum = __shfl_sync(~0U, own.minimum, i, 4);
  if (Decoder::HAS_ZEROS) by.zeros = __shfl_sync(~0U, own.zeros, i, 4);
  return by;
}

// The rows that a lane reads from. A decoder uses few of these addresses, and the compiler drops the rest.
struct rows_to_read {
  lane_rows held;
  row_place scaled, named;  // the second for reader::word_of

  __device__ __forceinline__ rows_to_read(const warp_share &share, const ffn_staging &s, int lane)
      : held(share.p, s, share.weights, share.first_row),
        scaled(lane_rows::place(share.p, s, share.weights, share.first_row, lane % 4)),
        named(share.p, s, share.weights, lane / 16, share.first_row + lane % 16) {}

  __device__ __forceinline__ staged_rows for_codes(const ffn_staging &s, column_order order, segment columns) const {
    staged_rows rows = held.in_stage(s, columns);
    const staged_row words = named.in_stage(s, columns);
    UNROLL
    for (int i = 0; order != AS_FRAGMENTS && i < 4; i++) {
      rows.at[i].part[FFN_CODES] = words.part[FFN_CODES];
      rows.at[i].swizzled_codes = words.swizzled_codes;
      rows.at[i].rows_below = 0;
    }
    return rows;
  }
};

// COLUMNS from `column`, which is a multiple of that.
template <ffn_dtype DTYPE, class Decoder, int OCTETS, int COLUMNS, int COUNT>
DEVICE void multiply_columns(const warp_share &share, packed_stage stage, const staged_rows &rows,
                             const staged_row &scaled, uint32_t column, float (&sums)[2][COUNT]) {
  constexpr int GROUP = Decoder::GROUP < COLUMNS ? Decoder::GROUP : COLUMNS;
  const auto in = [&](const staged_row &row, int i, uint32_t offset) INLINED -> reader {
    return {share.plan.staging, DTYPE, Decoder::BEST_ORDER, false, Decoder::CAN_LEAVE_SMALL, i, row, column, offset};
  };

  scaling by[4][COLUMNS / GROUP];
  group_sums<DTYPE, Decoder, OCTETS> group;
  UNROLL
  for (int offset = 0; offset < COLUMNS; offset += FFN_RUN) {
    UNROLL
    for (int first = offset; first < offset + FFN_RUN; first += 16) {
      if (first % GROUP) continue;
      const scaling own = Decoder::scaling_at(in(scaled, 0, first));
      UNROLL
      for (int i = 0; i < 4; i++)
        by[i][first / GROUP] =
            Decoder::SCALES_ITSELF ? Decoder::scaling_at(in(rows.at[i], i, first)) : scaling_of_row<Decoder>(own, i);
    }
    run_pairs x[OCTETS], codes[4];
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++)
      x[octet] = load_x(share, stage, Decoder::BEST_ORDER, octet, in(scaled, 0, offset));
    UNROLL
    for (int i = 0; i < 4; i++)
      codes[i] = codes_in_type_of_x<Decoder>(in(rows.at[i], i, offset), by[i][offset / GROUP]);
    UNROLL
    for (int step = 0; step < 2; step++) {
      group.add(codes, x, step);
      const int end = offset + 16 * (step + 1);
      if (end % GROUP) continue;
      UNROLL
      for (int i = 0; i < 4; i++) group.scale_into(sums, i, by[i][end / GROUP - 1]);
      group = {};
    }
  }
}

template <ffn_dtype DTYPE, int OCTETS>
struct few_tokens_loop {
  static constexpr int MOST_TOKENS = 8 * OCTETS;
  static constexpr ffn_dtype TYPE = DTYPE;
  static constexpr bool HAS_FEW_TOKENS = true;

  template <class Decoder, int TURN>
  DEVICE void multiply_with(const warp_share &share, float (&sums)[2][4 * OCTETS]) {
    const ffn_staging &s = share.plan.staging;
    const rows_to_read own(share, s, threadIdx.x % WARP);
    share.drain([&](packed_stage stage) INLINED {
      const staged_rows rows = own.for_codes(s, Decoder::BEST_ORDER, stage);
      const staged_row scaled = own.scaled.in_stage(s, stage);
      ROLLED
      for (uint32_t turn = stage.first / TURN + share.place; turn < stage.end / TURN; turn += share.team_size)
        multiply_columns<DTYPE, Decoder, OCTETS, TURN>(share, stage, rows, scaled, turn * TURN, sums);
    });
    if (Decoder::CAN_LEAVE_SMALL) undo_smallness(DTYPE, sums);
  }

  DEVICE void multiply(const warp_share &share, float (&sums)[2][4 * OCTETS]) {
    with_decoder<FFN_IN_FEW_TOKENS>(share.plan.staging, [&](auto decoder, auto turn) INLINED {
      multiply_with<decltype(decoder), decltype(turn)::value>(share, sums);
    });
  }
};

template <ffn_dtype DTYPE>
static const void *few_tokens_instance(int tokens) {
  return (const void *)(tokens <= 8 ? packed_kernel<few_tokens_loop<DTYPE, 1>>
                                    : packed_kernel<few_tokens_loop<DTYPE, 2>>);
}
