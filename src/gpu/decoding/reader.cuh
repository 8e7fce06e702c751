// What a decoder is given, and what it gives. Four lanes share a run of 32 columns of a row, and each gets four pairs
// of it.
//
// A weight is code · scale - minimum. A decoder's `codes` are in a 16-bit type, exact but for NF4's, and its
// `scaling_at` gives the other two as floats. A main loop may then scale the codes, or their sums. What neighbouring
// runs have in common is simply read again: the compiler reads it once.
#pragma once

#include "gpu/decoding/pairs.cuh"
#include "gpu/decoding/staging.cuh"

// Which columns of a run lane t of the four holds in its pair j.
enum column_order {
  AS_FRAGMENTS,  // 8j + 2t and the next, as the tensor cores number them
  BY_WORDS,      // 8t + j and 8t + j + 4, which is cheaper for nibbles; x must then be put in that order too
  BY_FOURS,      // 16(j / 2) + 4t + 2(j % 2) and the next, which is a word of each chunk of bytes
};

struct run_pairs {
  uint32_t at[4];
};

struct scaling {
  float scale, minimum = 0;
  float own_factor = 1;  // for a decoder that scales its codes itself
  uint32_t zeros = 0;    // for one that subtracts a zero point: what it needs for that
};

// A sum whose second term is known at compile time. Kept apart, that term becomes part of a load instruction.
struct two_terms {
  uint32_t variable, known;

  __device__ uint32_t value() const { return variable + known; }
  __device__ two_terms operator+(two_terms other) const { return {variable + other.variable, known + other.known}; }
  __device__ two_terms operator+(int more) const { return {variable, known + more}; }
  __device__ two_terms operator*(int factor) const { return {variable * factor, known * factor}; }
};

template <class Element>
DEVICE Element read(two_terms address) {
  return in_shared<Element>(computed_once(address.variable) + address.known);
}

// A place in a staged row. Everything but the row and `first` is known at compile time.
struct reader {
  const ffn_staging &staging;
  ffn_dtype dtype;
  column_order order;
  bool scales_fit;  // they are known to be exact in that type
  bool small;       // the codes may be left small, if the decoder CAN_LEAVE_SMALL: see small_exponent
  int index;        // of the row among the lane's four
  staged_row row;
  uint32_t first;  // a multiple of a power of two that exceeds the offset
  uint32_t offset;
  nibble_reader nibbles;  // if the codes are left small, in the order AS_FRAGMENTS

  // column / unit % count
  __device__ two_terms digit(uint32_t unit, uint32_t count = 1U << 31) const {
    return {first / unit % count, offset / unit % count};
  }

  // The address of the block or scale that holds the column.
  __device__ two_terms block(int columns, int bytes, int part = FFN_CODES) const {
    return two_terms{row.part[part]} + digit(columns) * bytes;
  }

  // The address of the run's chunk number `chunk` among swizzled codes of so many bits, plus `own` bytes.
  __device__ two_terms chunk_of_codes(int bits, int chunk, uint32_t own = 0) const {
    const uint32_t bytes = first / 8 * bits, lines = bytes / FFN_LINE_BYTES * staging.parts[FFN_CODES].line_pitch;
    const uint32_t at_first = computed_once((row.swizzled_codes + own ^ bytes % FFN_LINE_BYTES) + lines);
    return {at_first ^ offset / 8 * bits + chunk * FFN_CHUNK_BYTES, row.rows_below};
  }

  // The lane's word of a chunk, in any order but AS_FRAGMENTS. One instruction reads all four rows of every lane, so
  // the codes that `row` points to are then those of the row that the lane names for it.
  __device__ uint32_t word_of(two_terms chunk) const {
    const uint4 words = matrices_at(computed_once(chunk.variable) + chunk.known);
    return (&words.x)[index];
  }

  // As `block`, in groups of a size that is known only at run time, to be a multiple of `columns`.
  __device__ two_terms in_group(int part, int columns) const {
    return {row.part[part] + bytes_before(staging.parts[part], first + offset / columns * columns)};
  }
};

DEVICE two_terms lane_of_four() { return {threadIdx.x % 4}; }

template <class Pair>
DEVICE run_pairs each_pair(Pair pair) {
  return {{pair(0), pair(1), pair(2), pair(3)}};
}

// Whether the type of x holds a format's scales exactly.
enum fit { NEVER, ALWAYS, IF_OF_THAT_TYPE };

// What most decoders have in common.
struct usual_decoder {
  static constexpr int GROUP = 32;                          // columns with one scaling
  static constexpr column_order BEST_ORDER = AS_FRAGMENTS;  // the only other one that it supports
  static constexpr bool HAS_MINIMUM = false, HAS_ZEROS = false, CAN_LEAVE_SMALL = false;
  // The codes are the weights themselves, over a power of two that keeps them in range.
  static constexpr bool SCALES_ITSELF = false;
  static constexpr bool IS_QUICK_TO_SCALE = false;  // even by a float32
  static constexpr float LARGEST_CODE = 256;

  DEVICE ffn_dtype code_dtype(ffn_dtype dtype) { return dtype; }
  DEVICE constexpr fit scales_fit(ffn_dtype) { return NEVER; }
};
