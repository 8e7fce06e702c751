// What Ampere adds to the Hadamard transform of a 16-bit type: input that arrives in the background, and M on the
// tensor cores.
#include "gpu/hadamard/cluster.cuh"

// Spreads the four rows that product_loader reads at once over the banks, if plan.swizzle has any bits.
DEVICE int swizzled(const ffn_transform &job, const ffn_hadamard_plan &plan, int element) {
  return element ^ (element >> job.bits << 3 & plan.swizzle);
}

// A persistent block copies its next tile to shared memory while it works on this one.
struct staged_input {
  static constexpr bool STAGED = true;

  DEVICE void fetch(const ffn_transform &job, const ffn_hadamard_plan &plan, int64_t index, char *staging) {
    fetch(job, plan, {job, plan, index, job.x, job.x_stride}, staging);
  }

  DEVICE void fetch(const ffn_transform &job, const ffn_hadamard_plan &plan, const tile_in_memory &x, char *staging) {
    const auto copy = [&](auto source_of) {
#pragma unroll 4
      for (int i = 8 * threadIdx.x; i < x.count; i += 8 * blockDim.x)
        copy_async(shared_address(staging) + 2 * swizzled(job, plan, i), source_of(i), 16);
    };
    if (x.gap)
      copy([&](int i) { return x.at(FFN_FLOAT16, i); });
    else
      copy([&](int i) { return x.first + 2 * (uint32_t)i; });
    commit_copies();
  }

  DEVICE tile_in_memory await(const ffn_transform &job, const ffn_hadamard_plan &plan, int64_t index, char *staging) {
    tile_in_memory x(job, plan, index, job.x, job.runs_per_row * ffn_run_length(&job));
    x.first = staging;
    wait_for_copies<0>();
    __syncthreads();
    return x;
  }
};

// M comes first, while the input is still 16-bit, so every product is exact.
//
// The tile is taken as K rows, with its runs side by side. A warp multiplies up to 32 rows of M by a strip of 64
// columns. Each lane loads 8 neighbouring columns and gives one to each of 8 instructions, which leaves it with 16
// neighbouring sums.
template <ffn_dtype DTYPE>
struct product_loader {
  static constexpr ffn_hadamard_load KIND = FFN_LOAD_PRODUCTS;
  uint4 *fragments;  // of M, padded with zeros: [16 rows][16 columns][lane]
  int squares;       // along each side

  __device__ product_loader(const matrix_view &matrix, char *memory)
      : fragments((uint4 *)memory), squares((matrix.job.order + 15) / 16) {
    const int last = matrix.job.order - 1, lane = threadIdx.x % WARP;
    matrix.with_entries([&](auto at) {
      for (uint32_t square = threadIdx.x / WARP; square < squares * squares; square += blockDim.x / WARP) {
        const auto pair = [&](int down, int across) {
          const int a = min(square / squares * 16 + lane / 4 + down, last),
                    b = square % squares * 16 + lane % 4 * 2 + across;
          const float low = at(a, min(b, last)), high = at(a, min(b + 1, last));
          return narrow_pair(DTYPE, b <= last ? low : 0, b < last ? high : 0);
        };
        fragments[square * WARP + lane] = {pair(0, 0), pair(8, 0), pair(0, 8), pair(8, 8)};
      }
    });
    __syncthreads();
  }

  template <int HALVES>
  DEVICE void multiply(float (&sums)[HALVES][8][4], const uint4 (&factors)[HALVES], const uint4 (&rows)[4]) {
    UNROLL
    for (int j = 0; j < 8; j++) {
      const auto pair = [&](int i) {
        return __byte_perm((&rows[i].x)[j / 2], (&rows[i + 1].x)[j / 2], j % 2 ? 0x7632 : 0x5410);
      };
      UNROLL
      for (int half = 0; half < HALVES; half++) multiply_16x8<DTYPE>(sums[half][j], factors[half], pair(0), pair(2));
    }
  }

  // SQUARES is the number along each side if that is 1 or 2, and else 0.
  template <int SQUARES>
  __device__ __forceinline__ void load_strips(const ffn_transform &job, const ffn_hadamard_plan &plan,
                                              const tile_in_memory &x, float *tile) const {
    constexpr int HALVES = SQUARES == 1 ? 1 : 2;
    const int side = SQUARES ? SQUARES : squares, lane = threadIdx.x % WARP, columns = x.runs << job.bits;
    const uint32_t bands = (side + 1) / 2, row_bits = job.bits + x.spread_bits;
    const auto top_of = [&](int column) { return column + ((column >> job.bits) * (job.order - 1) << job.bits); };
    for (uint32_t item = threadIdx.x / WARP; item / bands * 64 < columns; item += blockDim.x / WARP) {
      const int strip = item / bands * 64, down = item % bands * 2;
      // Columns that do not exist repeat the last, and are dropped.
      const int top = top_of(min(strip + lane / 4 * 8, columns - 8)), kept = strip + lane % 4 * 16;
      const char *sources[4];  // 16 rows further down, the swizzle is the same
      const auto row_of = [&](int i) { return lane % 4 * 2 + i % 2 + i / 2 * 8; };
      UNROLL
      for (int i = 0; i < 4; i++)
        sources[i] = x.at(DTYPE, top) + 2 * (swizzled(job, plan, top + (row_of(i) << row_bits)) - top);
      float sums[HALVES][8][4] = {};
      ROLLED
      for (int other = 0; other < x.slices; other++) {
        const uint32_t signs = x.subtracts_slice(other) ? 0x80008000 : 0;
#pragma unroll(SQUARES ? SQUARES : 2)
        for (int across = 0; across < side; across++) {
          const int offset = 2 * ((16 * across << row_bits) + other * x.slice_distance);
          uint4 rows[4], factors[HALVES];
          UNROLL
          for (int i = 0; i < 4; i++)
            rows[i] = 16 * across + row_of(i) < job.order ? *(const uint4 *)(sources[i] + offset) : uint4{};
          UNROLL
          for (int half = 0; half < HALVES; half++) {
            const uint4 square = fragments[(min(down + half, side - 1) * side + across) * WARP + lane];
            factors[half] = {square.x ^ signs, square.y ^ signs, square.z ^ signs, square.w ^ signs};
          }
          multiply(sums, factors, rows);
        }
      }
      UNROLL
      for (int octet = 0; octet < 2 * HALVES; octet++) {
        const int a = 16 * down + 8 * octet + lane / 4;
        if (a >= job.order || kept >= columns) continue;
        float values[16], *target = tile + ffn_padded_index((top_of(kept) + (a << job.bits)) & ~15);
        UNROLL
        for (int i = 0; i < 16; i++) values[i] = sums[octet / 2][i % 8][octet % 2 * 2 + i / 8];
        butterflies<0, 4>(values);
        UNROLL
        for (int i = 0; i < 16; i += 4) store_floats<4>(target + i, values + i);
      }
    }
  }

  __device__ __forceinline__ void load(const ffn_transform &job, const ffn_hadamard_plan &plan, const tile_in_memory &x,
                                       float *tile) const {
    with_constant<0, 2>(squares > 2 ? 0 : squares,
                        [&](auto known) INLINED { load_strips<known.value>(job, plan, x, tile); });
  }
};

template <ffn_dtype DTYPE>
static const void *instance(ffn_hadamard_load load, bool staged, ffn_hadamard_room room) {
  using products = product_loader<DTYPE>;
  if (room == FFN_RUN_IN_A_CLUSTER)
    return (const void *)(load == FFN_LOAD_VECTORS ? hadamard_in_a_cluster<DTYPE, vector_loader<DTYPE>, staged_input>
                                                   : hadamard_in_a_cluster<DTYPE, products, staged_input>);
  if (load == FFN_LOAD_VECTORS) return (const void *)hadamard<DTYPE, vector_loader<DTYPE>, staged_input, false>;
  if (room == FFN_RUN_IN_SLICES) return (const void *)hadamard_in_slices<DTYPE, products>;
  if (room == FFN_RUN_SPILLS) return (const void *)hadamard<DTYPE, products, direct_input, true>;
  return (const void *)(staged ? hadamard<DTYPE, products, staged_input, false>
                               : hadamard<DTYPE, products, direct_input, false>);
}

const void *ffn_hadamard_kernel_sm80(ffn_dtype dtype, ffn_hadamard_load load, bool staged, ffn_hadamard_room room) {
  return (dtype == FFN_BFLOAT16 ? instance<FFN_BFLOAT16> : instance<FFN_FLOAT16>)(load, staged, room);
}
