// The packed kernel's main loop for up to 64 tokens at a time, in every format. It scales the weights before it
// multiplies them.
#pragma once

#include "gpu/decoding/operands.cuh"
#include "gpu/packed/kernel.cuh"

template <ffn_dtype DTYPE>
struct any_tokens_loop {
  static constexpr int MOST_TOKENS = FFN_ANY_TOKENS;
  static constexpr ffn_dtype TYPE = DTYPE;
  static constexpr bool HAS_FEW_TOKENS = false;

  template <int OCTETS>
  DEVICE void multiply_run(const warp_share &share, packed_stage stage, int column, const decoded_half<1> (&weights)[2],
                           float (&sums)[2][MOST_TOKENS / 2]) {
    const int lane = threadIdx.x % WARP;
    uint4 x[OCTETS];
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++)
      x[octet] =
          load_matrices(share.x_row(stage, octet, lane % 8) + lane / 8 * FFN_CHUNK_BYTES + FFN_OPERAND_BYTES * column);
    UNROLL
    for (int i = 0; i < 2 * OCTETS; i++)
      multiply_16x8<DTYPE>(sums_of_octet(sums[i % 2], i / 2), weights[i % 2].fragment(0), x[i / 2].x, x[i / 2].y);
    UNROLL
    for (int i = 0; i < 2 * OCTETS; i++)
      multiply_16x8<DTYPE>(sums_of_octet(sums[i % 2], i / 2), weights[i % 2].fragment(1), x[i / 2].z, x[i / 2].w);
  }

  template <class Decoder>
  DEVICE void take_turns(const Decoder &decoder, const warp_share &share, const lane_rows &own_rows, packed_stage stage,
                         float (&sums)[2][MOST_TOKENS / 2], shrinkage (&shrunk)[2]) {
    const ffn_staging &s = share.plan.staging;
    const staged_rows rows = own_rows.in_stage(s, stage);
    ROLLED
    for (uint32_t run = stage.first / FFN_RUN + share.place; run < stage.end / FFN_RUN; run += share.team_size) {
      const uint32_t column = run * FFN_RUN;
      const decoded_half<1> weights[] = {decoder.template decode<1>(s, rows, 0, column),
                                         decoder.template decode<1>(s, rows, 1, column)};
      for (int half = 0; half < 2; half++) shrunk[half].change(DTYPE, sums[half], weights[half].shrinking);
      if (share.tokens <= 16)
        multiply_run<2>(share, stage, column, weights, sums);
      else if (share.tokens <= 32)
        multiply_run<4>(share, stage, column, weights, sums);
      else
        multiply_run<8>(share, stage, column, weights, sums);
    }
  }

  DEVICE void multiply(const warp_share &share, float (&sums)[2][MOST_TOKENS / 2]) {
    const lane_rows own_rows(share.p, share.plan.staging, share.weights, share.first_row);
    shrinkage shrunk[2];
    with_scaling_decoder<DTYPE, FFN_IN_ANY_TOKENS>(share.plan.staging, [&](auto decoder) INLINED {
      share.drain([&](packed_stage stage) INLINED { take_turns(decoder, share, own_rows, stage, sums, shrunk); });
      if (decoder.SMALL) undo_smallness(DTYPE, sums);
    });
    for (int half = 0; half < 2; half++) shrunk[half].change(DTYPE, sums[half], {});
  }
};
