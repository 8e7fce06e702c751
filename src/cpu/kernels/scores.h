// A router's scores, and the integer keys that stand for them. Keys are compared as vectors: a branch on a score would
// often be mispredicted.
#pragma once

#include "cpu/kernels/exponential.h"

// e^z for z ≤ 0, down to where it underflows.
FFN_INLINE vec exp_of_negative(vec z) {
  const vec t = vec_max(vec_splat(-158), z * vec_splat(FFN_LOG2_E));
  return vec_exp2(t, FFN_EXP2_SHIFT + 1) * vec_splat(FFN_EXP2_UNSHIFT / 2);
}

FFN_INLINE vec sigmoid(vec logits) { return vec_logistic(logits * vec_splat(-FFN_LOG2_E)); }

// For all lanes, whatever LANES is.
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

FFN_INLINE integers integers_at(const void *p) {
  integers result;
  memcpy(&result, p, sizeof result);
  return result;
}

FFN_INLINE integers choose(integers mask, integers a, integers b) { return (a & mask) | (b & ~mask); }

FFN_INLINE vec as_vec(integers v) {
  vec bits;
  memcpy(&bits, &v, sizeof bits);
  return bits;
}

FFN_INLINE integers larger(integers a, integers b) {
  const vec largest = vec_max_as_integers(as_vec(a), as_vec(b));
  return integers_at(&largest);
}

enum { TAKEN = INT32_MIN, NOT_A_NUMBER };  // the lowest keys

// They rise with the scores, as ffn_rank_key's do.
FFN_INLINE integers keys_of(vec scores) {
  scores += vec_zero();  // -0 ties with 0
  const integers bits = integers_at(&scores), zero = {0};
  return choose((bits & INT32_MAX) > 0x7f800000, zero + NOT_A_NUMBER, bits ^ (bits >> 31 & INT32_MAX));
}
