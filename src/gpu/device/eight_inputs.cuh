// A lane's eight neighbouring inputs of one row, and their product. That is not the order of mma's fragments, but it
// only permutes k, and in the same way for both operands. Where either is float32, they are multiplied in planes.
#pragma once

#include "gpu/device/planes.cuh"

template <ffn_dtype DTYPE>
struct eight_inputs {
  static constexpr int BYTES = DTYPE == FFN_FLOAT32 ? 4 : 2;
  uint4 chunks[BYTES / 2];

  template <class WordOf>
  DEVICE eight_inputs of_words(WordOf word_of) {
    eight_inputs inputs;
    UNROLL
    for (int i = 0; i < 2 * BYTES; i++) (&inputs.chunks[i / 4].x)[i % 4] = word_of(i);
    return inputs;
  }

  // From shared memory, or zeros unless they exist.
  __device__ __forceinline__ void load(uint32_t row, int input, bool exist) {
    UNROLL
    for (int i = 0; i < BYTES / 2; i++) chunks[i] = exist ? load_shared(row + BYTES * input + 16 * i) : uint4{};
  }

  __device__ uint32_t word(int i) const { return (&chunks[i / 4].x)[i % 4]; }

  template <int PAIRS>
  __device__ void split_into(planes<DTYPE, PAIRS> &to, int place, int pair) const {
    if constexpr (DTYPE == FFN_FLOAT32)
      to.split(place, __uint_as_float(word(2 * pair)), __uint_as_float(word(2 * pair + 1)));
    else
      to.split(place, word(pair));
  }
};

// Two of each lane's four pairs, from `pair` on. The weights are its two rows of one half.
template <ffn_dtype X, ffn_dtype WEIGHTS>
DEVICE void multiply_step(float (&sums)[4], const eight_inputs<WEIGHTS> (&weights)[2], const eight_inputs<X> &x,
                          int pair) {
  if constexpr (X == WEIGHTS && X != FFN_FLOAT32) {
    const uint4 a = {weights[0].word(pair), weights[1].word(pair), weights[0].word(pair + 1),
                     weights[1].word(pair + 1)};
    multiply_16x8<X>(sums, a, x.word(pair), x.word(pair + 1));
  } else {
    planes<WEIGHTS, 4> a;
    planes<X, 2> b;
    UNROLL
    for (int i = 0; i < 4; i++) weights[i % 2].split_into(a, i, pair + i / 2);
    UNROLL
    for (int i = 0; i < 2; i++) x.split_into(b, i, pair + i);
    multiply_planes(sums, a, b);
  }
}
