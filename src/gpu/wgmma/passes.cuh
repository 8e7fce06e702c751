// The wgmma kernel's epilogue in registers: passes over a thread's sums, in place, each of which one branch can skip.
// A loop over a few sums at a time would be less code, but its branches cost up to a fifth of the kernel's time.
// The operations are those of finish_halves, and so are the bits.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx_wgmma.cuh"
#include "gpu/wgmma/parameters.h"

DEVICE const ffn_addend &bias_of_half(const ffn_product &p, int half) { return p.bias[p.paired ? half : 0]; }

// An element of a bias, not yet widened: that would wait for it, and it is meant to arrive during the main loop.
DEVICE uint32_t request_bias(const ffn_product &p, const ffn_addend &bias, int32_t expert, int column) {
  if (!bias.data || column >= (int)p.n) return 0;
  const int64_t index = expert * bias.row_stride + column * bias.column_stride;
  return bias.dtype == FFN_FLOAT32 ? ((const uint32_t *)bias.data)[index] : ((const uint16_t *)bias.data)[index];
}

// The element that `lane` has requested.
template <ffn_dtype DTYPE>
DEVICE float bias_in_lane(const ffn_addend &bias, uint32_t requested, int lane) {
  return __shfl_sync(~0U, bias.dtype == FFN_FLOAT32 ? __uint_as_float(requested) : widen(DTYPE, requested), lane);
}

// A column of the output or the residual. An element's address takes one instruction, since the plan has checked that
// the stride fits 32 bits.
struct matrix_column {
  const char *top;
  uint32_t row_bytes;

  __device__ matrix_column(const void *data, int64_t row_stride, int column)
      : top(computed_once((const char *)data + FFN_OPERAND_BYTES * column)),
        row_bytes(FFN_OPERAND_BYTES * (uint32_t)row_stride) {}

  template <class Run>
  __device__ Run *at(uint32_t row) const {
    Run *run = (Run *)(top + (uint64_t)row * row_bytes);
    __builtin_assume(__isGlobal(run));
    return run;
  }
};

DEVICE matrix_column residual_column(const ffn_product &p, int column) {
  return {p.residual.data, p.residual.row_stride, column};
}

template <ffn_dtype DTYPE>
DEVICE void add_residual_pair(const ffn_product &p, uint32_t pair, float *values) {
  values[0] = fmaf(widen(DTYPE, pair), p.beta, values[0]);
  values[1] = fmaf(widen(DTYPE, pair >> 16), p.beta, values[1]);
}

// Eight neighbouring values: a chunk, or a lane's of four matrices.
template <ffn_dtype DTYPE>
DEVICE void add_residual_square(const ffn_product &p, uint4 pairs, float *values) {
  UNROLL
  for (int i = 0; i < 4; i++) add_residual_pair<DTYPE>(p, (&pairs.x)[i], values + 2 * i);
}

// A warp's 16 × 16 results, for store_matrices.
template <ffn_dtype DTYPE>
DEVICE uint4 narrow_square(const float *values) {
  const auto pair = [&](int i) { return narrow_pair(DTYPE, values[i], values[i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// The same gate, but the compiler knows its type.
template <ffn_dtype DTYPE>
DEVICE ffn_gate gate_in(ffn_gate gate) {
  gate.step_dtype = gate.step_dtype == FFN_FLOAT32 ? FFN_FLOAT32 : DTYPE;
  return gate;
}

// `output` knows where the sums lie in the tile, and so supplies add_bias, add_residual and store.
template <int COUNT, class Output>
DEVICE void scale_and_add_biases(const ffn_product &p, Output &output, float (&first)[COUNT], float (&second)[COUNT]) {
  if (p.alpha != 1) {
    change_each(first, [&](float sum) { return sum * p.alpha; });
    change_each(second, [&](float sum) { return sum * p.alpha; });
  }
  if (bias_of_half(p, 0).data) output.add_bias(first, 0);
  if (bias_of_half(p, 1).data) output.add_bias(second, 1);
}

// Only the first `wanted` sums of each half matter. A jump over a pass misses the instruction cache, so the usual ways
// make few.
template <ffn_dtype DTYPE, int COUNT, class Output>
DEVICE void activate_and_store(const ffn_product &p, Output &output, float (&first)[COUNT], float (&second)[COUNT],
                               int wanted) {
  ROLLED
  for (int half = 0;; half++) {
    if (p.paired && is_swiglu(p.gate) && !p.residual.data) {
      apply_swiglu(first, second, wanted);
    } else {
      if (p.activates) activate_half(gate_in<DTYPE>(p.gate), p.paired, first, second, wanted);
      if (p.residual.data) output.add_residual(first, half);
    }
    output.store(first, half);
    if (p.paired || half == 1) return;
    UNROLL
    for (int i = 0; i < COUNT; i++) first[i] = second[i];
  }
}

template <ffn_dtype DTYPE, int COUNT, class Output>
DEVICE void finish_in_registers(const ffn_product &p, const ffn_wgmma_plan &plan, Output &output, float (&first)[COUNT],
                                float (&second)[COUNT], int wanted) {
  if (plan.scales_or_adds) scale_and_add_biases(p, output, first, second);
  activate_and_store<DTYPE>(p, output, first, second, wanted);
}
