// The Hadamard transform of 16-bit runs whose length is a power of two. Bound by memory, for which it must spend few
// instructions on an element: so the length is a constant, and a value crosses shared memory at most once.
//
// Four lanes load a span of neighbouring elements, 32 at a time. The tensor cores transform four bits of the position
// as they widen them, and the lanes the rest of the span in their registers. If a run is longer, a thread then takes
// the same few elements from each of its spans.
#include "gpu/device/overlap.cuh"
#include "gpu/device/ptx.cuh"
#include "gpu/hadamard/butterflies.cuh"
#include "gpu/hadamard/powers.h"

constexpr int SPAN_BITS = FFN_POWER_SPAN_BITS, SPAN = FFN_POWER_SPAN, PITCH = FFN_POWER_PITCH;
constexpr int PIECE_BITS = 5, PIECE = 1 << PIECE_BITS;  // what four lanes load at once
constexpr int PIECES = SPAN / PIECE;

// Runs are numbered as if each row had 2^row_bits of them.
template <int BITS>
struct run_place {
  int64_t row, in_row;
  bool exists;

  __device__ run_place(const ffn_transform &job, int row_bits, int64_t run)
      : row(run >> row_bits), in_row(run - (row << row_bits)), exists(row < job.m && in_row < job.runs_per_row) {}

  __device__ uint16_t *in(const void *data, int64_t stride) const {
    return (uint16_t *)data + row * stride + (in_row << BITS);
  }
};

// Transforms all of a piece's bits but bit 1. The instruction has that bit in its rows, and the others along k. So a
// lane gets back the eight places that it gave.
template <ffn_dtype DTYPE>
DEVICE void multiply_piece(uint4 chunk, float *values) {
  constexpr uint32_t ONES = DTYPE == FFN_BFLOAT16 ? 0x3f803f80 : 0x3c003c00;
  constexpr uint32_t BOTH_SIGNS = 0x80008000, SECOND_SIGN = 0x80000000;
  const uint32_t lane = threadIdx.x % WARP, column = lane / 4;
  // An entry is negative if its input and output share an odd number of bits. A lane's number has bits 3 and 4 of the
  // input, and `column` has bits 0, 3 and 4 of the output.
  const uint32_t signs = ONES ^ (__popc(lane % 4 & column / 2) % 2 ? BOTH_SIGNS : 0) ^ (column % 2 ? SECOND_SIGN : 0);
  UNROLL
  for (int half = 0; half < 2; half++) {  // bit 2 of the output
    float sums[4] = {};
    multiply_16x8<DTYPE>(sums, chunk, signs, half ? signs ^ BOTH_SIGNS : signs);
    UNROLL
    for (int i = 0; i < 4; i++) values[4 * half + i] = sums[i];
  }
}

template <ffn_dtype DTYPE, int BITS>
struct power_transform {
  static constexpr int LENGTH = 1 << BITS, TILE = ffn_power_tile(BITS), THREADS = ffn_power_threads(BITS);
  using span_values = float[8 * PIECES];

  const ffn_transform &job;
  int row_bits;

  __device__ run_place<BITS> run_of_tile(int run) const {
    return {job, row_bits, (int64_t)blockIdx.x * (TILE / LENGTH) + run};
  }

  // Calls visit(piece, its run, the lane's first element in that).
  template <class Visit>
  __device__ __forceinline__ void for_each_piece(Visit visit) const {
    const uint32_t first = threadIdx.x / 4 * SPAN;
    UNROLL
    for (int piece = 0; piece < PIECES; piece++)
      visit(piece, run_of_tile(first / LENGTH + piece * PIECE / LENGTH),
            first % LENGTH + threadIdx.x % 4 * 8 + piece * PIECE % LENGTH);
  }

  __device__ __forceinline__ void transform_span(span_values &values) const {
    constexpr int PIECE_INDEX_BITS = (BITS < SPAN_BITS ? BITS : SPAN_BITS) - PIECE_BITS;
    uint4 chunks[PIECES];
    for_each_piece([&](int piece, run_place<BITS> run, uint32_t element) {
      chunks[piece] = run.exists ? *(const uint4 *)(run.in(job.x, job.x_stride) + element) : uint4{};
    });
    UNROLL
    for (int piece = 0; piece < PIECES; piece++) multiply_piece<DTYPE>(chunks[piece], values + 8 * piece);
    butterflies<1, 2>(values);  // the bit that the tensor cores left
    butterflies<3, 3 + PIECE_INDEX_BITS>(values);
  }

  __device__ __forceinline__ void store_span(const span_values &values) const {
    for_each_piece([&](int piece, run_place<BITS> run, uint32_t element) {
      const float *own = values + 8 * piece;
      const auto pair = [&](int i) { return narrow_pair(DTYPE, own[i] * job.scale, own[i + 1] * job.scale); };
      if (run.exists) *(uint4 *)(run.in(job.out, job.out_stride) + element) = {pair(0), pair(2), pair(4), pair(6)};
    });
  }

  DEVICE void park_span(const span_values &values, float *spans) {
    float *own = spans + threadIdx.x / 4 * PITCH + threadIdx.x % 4 * 8;
    UNROLL
    for (int i = 0; i < 8 * PIECES; i += 4) store_floats<4>(own + i / 8 * PIECE + i % 8, values + i);
  }

  // The thread takes WIDTH elements of each span of a run.
  __device__ __forceinline__ void finish_run(const float *spans, int run_in_tile) const {
    constexpr int SPANS = LENGTH / SPAN, WIDTH = SPAN / THREADS, WIDTH_BITS = WIDTH / 2;
    static_assert(WIDTH == 1 << WIDTH_BITS);
    const uint32_t element = WIDTH * threadIdx.x;
    const run_place<BITS> run = run_of_tile(run_in_tile);
    if (!run.exists) return;
    float values[WIDTH * SPANS];
    UNROLL
    for (int i = 0; i < SPANS; i++)
      load_floats<WIDTH>(values + WIDTH * i, spans + element + (run_in_tile * SPANS + i) * PITCH);
    butterflies<WIDTH_BITS, WIDTH_BITS + BITS - SPAN_BITS>(values);
    uint16_t *target = run.in(job.out, job.out_stride) + element;
    UNROLL
    for (int i = 0; i < SPANS; i++)
      store_scaled<DTYPE, WIDTH>((char *)(target + i * SPAN), values + WIDTH * i, job.scale);
  }

  __device__ __forceinline__ void run() const {
    extern __shared__ __align__(16) float spans[];
    span_values values;
    transform_span(values);
    if constexpr (LENGTH <= SPAN) {
      store_span(values);
    } else {
      park_span(values, spans);
      __syncthreads();
      UNROLL
      for (int run = 0; run < TILE / LENGTH; run++) finish_run(spans, run);
    }
  }
};

template <ffn_dtype DTYPE, int BITS>
static __global__ void __launch_bounds__(ffn_power_threads(BITS))
    hadamard_of_a_power(const __grid_constant__ ffn_transform job, int row_bits) {
  let_next_kernel_start(true);
  wait_for_earlier_kernels();
  power_transform<DTYPE, BITS>{job, row_bits}.run();
}

template <ffn_dtype DTYPE, int BITS = FFN_MOST_POWER_BITS>
static const void *instance(int bits) {
  if constexpr (BITS > FFN_FEWEST_POWER_BITS)
    if (bits < BITS) return instance<DTYPE, BITS - 1>(bits);
  return (const void *)hadamard_of_a_power<DTYPE, BITS>;
}

const void *ffn_hadamard_power_kernel(ffn_dtype dtype, int bits) {
  return dtype == FFN_BFLOAT16 ? instance<FFN_BFLOAT16>(bits) : instance<FFN_FLOAT16>(bits);
}
