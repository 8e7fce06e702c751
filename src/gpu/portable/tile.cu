// Many tokens, with any type and strides, on any GPU. Bound by float32 FMAs. It assumes no warp width.
//
// A block owns 128 tokens and 128 weight rows, and a thread 8 × 8 of their sums: 4 × 4 in each pair of halves. Both
// operands pass through shared memory as floats, [k][row], while the next DEPTH inputs wait in registers. A run of
// products is summed in order of k, and the runs are added in order.
#include "gpu/device/epilogue.cuh"
#include "gpu/portable/parameters.h"

constexpr int HALF = FFN_PORTABLE_TILE / 2, DEPTH = 8, PITCH = FFN_PORTABLE_TILE + 4;
constexpr ffn_dtype MIXED = 0;  // as DTYPE: x and the weights differ, and their types are read at run time
static_assert(FFN_PORTABLE_TILE * DEPTH == 4 * FFN_PORTABLE_THREADS, "each thread brings four elements of a slab");

// One thread's share in bringing an operand's slabs to shared memory. Its four elements lie along the dense dimension.
template <ffn_dtype DTYPE>
struct slab_loader {
  const char *source;
  int64_t stride, slab_bytes;
  int input, rows, target;
  ffn_dtype given_dtype;
  bool transposed, aligned;

  __device__ ffn_dtype dtype() const { return DTYPE == MIXED ? given_dtype : DTYPE; }

  // Half of the threads serve each half of the tile. Row i of the half is row_of(i) of the matrix, if i < `existing`.
  template <class Matrix, class RowOf>
  __device__ slab_loader(ffn_dtype given, const Matrix &matrix, int half, int64_t existing, bool in_order, RowOf row_of)
      : given_dtype(given) {
    const int thread = threadIdx.x % (FFN_PORTABLE_THREADS / 2);
    transposed = in_order && llabs(matrix.row_stride) < llabs(matrix.column_stride);
    const int row = transposed ? thread % (HALF / 4) * 4 : thread / (DEPTH / 4);
    input = transposed ? thread / (HALF / 4) : thread % (DEPTH / 4) * 4;
    rows = (int)ffn_max(ffn_min(existing - row, 4), 0);
    source = address_in(dtype(), matrix, rows ? row_of(row) : 0, input);
    stride = transposed ? matrix.row_stride : matrix.column_stride;
    slab_bytes = DEPTH * matrix.column_stride * ffn_dtype_bytes(dtype());
    aligned = has_aligned_fours(dtype(), matrix, transposed) && rows >= (transposed ? 4 : 1);
    target = input * PITCH + half * HALF + row;
  }

  __device__ four next(int64_t inputs_left) {
    const char *p = source;
    source += slab_bytes;
    if (aligned && inputs_left >= DEPTH) return load_aligned_four(dtype(), p);
    const int inputs = (int)ffn_min(inputs_left, DEPTH) - input;
    return load_four(dtype(), p, stride, inputs <= 0 || rows == 0 ? 0 : transposed ? rows : inputs);
  }

  __device__ void store(float *slab, four values) const {
    if (transposed)
      *(four *)(slab + target) = values;
    else {
      UNROLL
      for (int i = 0; i < 4; i++) slab[target + i * PITCH] = values.at[i];
    }
  }
};

static __device__ __noinline__ void finish(const ffn_product &p, row_span tokens, int token, int64_t column, four first,
                                           four second) {
  finish_halves(p, tokens, token, column, HALF, first, second);
}

// The totals are volatile to keep them in memory, since there are no registers to spare.
DEVICE void add_to_totals(four (&sums)[8][2], volatile float (&totals)[64], bool first_run, bool last_run) {
  UNROLL
  for (int i = 0; i < 64; i++) {
    float &sum = sums[i / 8][i / 4 % 2].at[i % 4];
    if (!first_run) sum += totals[i];
    if (last_run) continue;
    totals[i] = sum;
    sum = 0;
  }
}

template <ffn_dtype DTYPE, bool GROUPED>
static __global__ void __launch_bounds__(FFN_PORTABLE_THREADS, 2) portable_tile(const __grid_constant__ ffn_product p) {
  __shared__ __align__(16) float x_slabs[2][DEPTH * PITCH], weight_slabs[2][DEPTH * PITCH];
  const int outputs = FFN_PORTABLE_TILE / ffn_weight_count(&p), half = threadIdx.x / (FFN_PORTABLE_THREADS / 2);
  const block_tile tile = tile_of_block<GROUPED>(p, FFN_PORTABLE_TILE, outputs);
  if (tile.tokens.count == 0) return;
  const int64_t column = (int64_t)tile.column * outputs, row = first_row_of_half(p, half, column, HALF);

  slab_loader<DTYPE> x_loader(p.x_dtype, p.x, half, tile.tokens.count - half * HALF, !GROUPED,
                              [&](int i) { return tile.tokens.x_row(p, half * HALF + i); });
  const expert_weight weight = weight_of_half(p, half, tile.tokens.expert);
  slab_loader<DTYPE> weight_loader(ffn_native_dtype(weight.format), weight, half, p.n - row, true,
                                   [&](int i) { return row + i; });
  // Each run of 32 threads covers 4 × 8 squares, which shared memory serves in few passes.
  const int own_token = (threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8) * 4;
  const int own_column = (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * 4;

  four sums[8][2] = {};
  volatile float totals[64];
  const int run = ffn_products_in_a_run(p.k);
  four x_next = x_loader.next(p.k), weight_next = weight_loader.next(p.k);
  int buffer = 0;
  for (int64_t left = p.k; left > 0; left -= DEPTH, buffer ^= 1) {
    x_loader.store(x_slabs[buffer], x_next);
    weight_loader.store(weight_slabs[buffer], weight_next);
    __syncthreads();
    x_next = x_loader.next(left - DEPTH);
    weight_next = weight_loader.next(left - DEPTH);
    UNROLL
    for (int input = 0; input < DEPTH; input++) {
      four x[2], w[2];
      UNROLL
      for (int h = 0; h < 2; h++) {
        x[h] = *(const four *)&x_slabs[buffer][input * PITCH + h * HALF + own_token];
        w[h] = *(const four *)&weight_slabs[buffer][input * PITCH + h * HALF + own_column];
      }
      UNROLL
      for (int t = 0; t < 8; t++) {
        UNROLL
        for (int c = 0; c < 8; c++)
          sums[t][c / 4].at[c % 4] = fmaf(x[t / 4].at[t % 4], w[c / 4].at[c % 4], sums[t][c / 4].at[c % 4]);
      }
    }
    const int64_t done = p.k - left + DEPTH;
    if ((done & (run - 1)) == 0 && left > DEPTH) add_to_totals(sums, totals, done == run, false);
  }
  if (p.k > run) add_to_totals(sums, totals, false, true);
  UNROLL
  for (int t = 0; t < 8; t++)
    finish(p, tile.tokens, t / 4 * HALF + own_token + t % 4, column + own_column, sums[t][0], sums[t][1]);
}

const void *ffn_portable_tile_kernel(ffn_dtype dtype, bool grouped) {
  if (dtype == MIXED) return (const void *)(grouped ? portable_tile<MIXED, true> : portable_tile<MIXED, false>);
  return instance_for(
      dtype, [&](auto type) { return grouped ? portable_tile<type.value, true> : portable_tile<type.value, false>; });
}
