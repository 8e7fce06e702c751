// How the tile kernel's operands reach shared memory: in slabs of DEPTH inputs, as floats, [input][row].
//
// A loader's fetch() reads a thread's share of the next slabs into registers, and its store() writes that share out.
// Half of the threads serve each half of the tile.
#pragma once

#include "gpu/device/decode.cuh"
#include "gpu/device/epilogue.cuh"
#include "gpu/portable/parameters.h"

constexpr int HALF = FFN_PORTABLE_TILE / 2, DEPTH = 8, PITCH = FFN_PORTABLE_TILE + 4, SLAB = DEPTH * PITCH;
constexpr ffn_dtype MIXED = 0;  // as DTYPE: x and the weights differ, and their types and formats are read at run time
static_assert(FFN_PORTABLE_TILE * DEPTH == 4 * FFN_PORTABLE_THREADS, "each thread brings four elements of a slab");

DEVICE int half_of_thread() { return threadIdx.x / (FFN_PORTABLE_THREADS / 2); }
DEVICE int thread_in_half() { return threadIdx.x % (FFN_PORTABLE_THREADS / 2); }

DEVICE void store_four_inputs(float *first, four values) {
  UNROLL
  for (int i = 0; i < 4; i++) first[i * PITCH] = values.at[i];
}

// One native operand. A thread's four elements lie along its dense dimension.
template <ffn_dtype DTYPE>
struct operand_loader {
  const char *source;
  int64_t stride, slab_bytes;
  int input, rows, target;
  bool transposed, aligned;

  // Row i of the thread's half is row_of(i) of the matrix, if i < `existing`.
  template <class Matrix, class RowOf>
  __device__ operand_loader(const Matrix &matrix, int64_t existing, bool in_order, RowOf row_of) {
    const int thread = thread_in_half();
    transposed = in_order && llabs(matrix.row_stride) < llabs(matrix.column_stride);
    const int row = transposed ? thread % (HALF / 4) * 4 : thread / (DEPTH / 4);
    input = transposed ? thread / (HALF / 4) : thread % (DEPTH / 4) * 4;
    rows = (int)ffn_max(ffn_min(existing - row, 4), 0);
    source = address_in(DTYPE, matrix, rows ? row_of(row) : 0, input);
    stride = transposed ? matrix.row_stride : matrix.column_stride;
    slab_bytes = DEPTH * matrix.column_stride * ffn_dtype_bytes(DTYPE);
    aligned = has_aligned_fours(DTYPE, matrix, transposed) && rows >= (transposed ? 4 : 1);
    target = input * PITCH + half_of_thread() * HALF + row;
  }

  __device__ four next(int64_t inputs_left) {
    const char *p = source;
    source += slab_bytes;
    if (aligned && inputs_left >= DEPTH) return load_aligned_four(DTYPE, p);
    const int inputs = (int)ffn_min(inputs_left, DEPTH) - input;
    return load_four(DTYPE, p, stride, inputs <= 0 || rows == 0 ? 0 : transposed ? rows : inputs);
  }

  __device__ void store(float *slab, four values) const {
    if (transposed)
      *(four *)(slab + target) = values;
    else
      store_four_inputs(slab + target, values);
  }
};

// x and weights of one type.
template <ffn_dtype DTYPE>
struct slab_loader {
  static constexpr int X_SLABS = 1;
  operand_loader<DTYPE> x_loader, weight_loader;
  four x, weights;

  // `row` is the first weight row of the thread's half.
  __device__ slab_loader(const ffn_product &p, const row_span &tokens, bool grouped, int64_t row)
      : x_loader(p.x, tokens.count - half_of_thread() * HALF, !grouped,
                 [&](int i) { return tokens.x_row(p, half_of_thread() * HALF + i); }),
        weight_loader(weight_of_half(p, half_of_thread(), tokens.expert), p.n - row, true,
                      [&](int i) { return row + i; }) {}

  __device__ void fetch(const ffn_product &, int64_t inputs_left) {
    x = x_loader.next(inputs_left);
    weights = weight_loader.next(inputs_left);
  }

  __device__ void store(float *x_slabs, float *weight_slab) const {
    x_loader.store(x_slabs, x);
    weight_loader.store(weight_slab, weights);
  }
};

// Four stored columns of a row of the weight that a half reads, with zeros for what lies outside it.
static __device__ __noinline__ four decode_four(const ffn_product &p, int half, ffn_place at) {
  four values = {};
  ROLLED
  for (int i = 0; i < 4; i++, at.column++) {
    const float value = at.row < p.n && at.column < p.k ? weight_at(p.weight[p.paired ? half : 0], at) : 0;
    values = {{values.at[1], values.at[2], values.at[3], value}};  // an index would put them in memory
  }
  return values;
}

// The elements of x that those columns meet, in row at.row of x. A negative row is all zeros.
DEVICE four gather_four(const ffn_product &p, int half, ffn_place at) {
  four values = {};
  UNROLL
  for (int i = 0; i < 4; i++) {
    if (at.row < 0 || at.column + i >= p.k) break;
    const int64_t input = ffn_input_of(&p.weight[p.paired ? half : 0], at.expert, at.column + i, p.k);
    values.at[i] = load_element(p.x_dtype, address_in(p.x_dtype, p.x, at.row, input), 0);
  }
  return values;
}

// Weights of any format, an element at a time. Gate and up may have different permutations, so each half of the
// weights gets a slab of x in its own order.
template <>
struct slab_loader<MIXED> {
  static constexpr int X_SLABS = 2;
  int64_t x_row, weight_row;
  int32_t expert;
  four x[X_SLABS], weights;

  DEVICE int own_row() { return threadIdx.x / (DEPTH / 4); }  // of the tile
  DEVICE int own_input() { return threadIdx.x % (DEPTH / 4) * 4; }

  __device__ slab_loader(const ffn_product &p, const row_span &tokens, bool, int64_t row)
      : x_row(own_row() < tokens.count ? tokens.x_row(p, own_row()) : -1),
        weight_row(row + own_row() % HALF),
        expert(tokens.expert) {}

  __device__ void fetch(const ffn_product &p, int64_t inputs_left) {
    const int64_t column = p.k - inputs_left + own_input();
    weights = decode_four(p, half_of_thread(), {expert, weight_row, column});
    UNROLL
    for (int half = 0; half < X_SLABS; half++) x[half] = gather_four(p, half, {expert, x_row, column});
  }

  __device__ void store(float *x_slabs, float *weight_slab) const {
    const int target = own_input() * PITCH + own_row();
    UNROLL
    for (int half = 0; half < X_SLABS; half++) store_four_inputs(x_slabs + half * SLAB + target, x[half]);
    store_four_inputs(weight_slab + target, weights);
  }
};
