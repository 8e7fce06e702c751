// finish_one for a thread that has only an output or two, so that nothing hides the latency of its instructions.
//
// If the product ffn_has_plain_epilogue, it takes a short cut with the same bits. What does not need the sums is then
// done ahead, before the main loop.
#pragma once

#include "gpu/device/epilogue.cuh"

// A DTYPE of float32 has no short cut.
template <ffn_dtype DTYPE>
class single_output {
 public:
  __device__ single_output(const ffn_product &p, bool is_plain) : p(p), is_plain(DTYPE != FFN_FLOAT32 && is_plain) {}

  // The earlier kernels must have ended.
  __device__ __forceinline__ void prepare(const row_span &tokens, int token, uint32_t column) {
    if (!is_plain) return prefetch_addends(p, tokens, token, column);
    row = (uint32_t)tokens.out_row(token);
    if (p.residual.data) residual = ((const uint16_t *)p.residual.data)[row * p.residual.row_stride + column];
  }

  // `sums` are the gate's and any up's.
  __device__ __forceinline__ void finish(const row_span &tokens, int token, uint32_t column, float2 sums) const {
    if (__builtin_expect(!is_plain, false)) return finish_one(p, tokens, token, column, sums.x, sums.y);
    const float activated = p.paired ? silu_of(sums.x) * sums.y : sums.x;
    const float value = p.residual.data ? fmaf(widen(DTYPE, residual), p.beta, activated) : activated;
    store_element(DTYPE, p.out, row * p.out_stride + column, value);
  }

  // For a further output, which was not prepared.
  __device__ __forceinline__ void move_to(const row_span &tokens, int token, uint32_t column) {
    if (is_plain) prepare(tokens, token, column);
  }

 private:
  const ffn_product &p;
  const bool is_plain;
  uint32_t row = 0;
  uint32_t residual = 0;  // not yet widened, which would wait for it
};
