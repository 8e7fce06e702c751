// A matrix times up to four vectors, of one native type with any strides and alignment. The matrix is the weights or,
// if there are fewer outputs than tokens, x. Bound by latency or by reading it, so the tensor cores would gain nothing.
//
// A thread has four lines of the matrix, and reads single elements. Threads take turns along k, and on Hopper so may
// the blocks of a cluster. A thread adds its products in runs; then lanes are added in a tree, and warps and blocks in
// order.
#include "gpu/device/epilogue.cuh"
#include "gpu/device/ptx_sm90.cuh"
#include "gpu/thin/parameters.h"

constexpr int THREADS = FFN_THIN_THREADS, LINES = FFN_THIN_OWN_LINES, WARP_SHIFT = 5;

// A thread's lines of one side: those of outputs `first`, `first + step` and so on, for x or for each weight. Those
// that do not exist repeat the last that does; their sums are dropped.
template <ffn_dtype DTYPE, int COUNT>
class own_lines {
  const char *starts[COUNT];
  int input_bytes;

 public:
  __device__ __forceinline__ own_lines(const ffn_thin_side &side, int first, int step) : input_bytes(side.input_bytes) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      const int output = min(first + (side.is_paired ? i / 2 : i) * step, side.outputs - 1);
      starts[i] = computed_once(side.data[i % 2] + output * side.line_bytes);
    }
  }

  // The first of the thread's inputs, into the L2 cache. Neighbouring lanes ask for different ones, since they share
  // lines.
  __device__ __forceinline__ void prefetch(int input, int k, int step) const {
    input += threadIdx.x % 8 * step;
    UNROLL
    for (int i = 0; i < COUNT && input < k; i++) prefetch_line(starts[i] + (int64_t)input * input_bytes);
  }

  __device__ __forceinline__ void read(float (&values)[COUNT], int input) const {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      const char *at = starts[i] + (int64_t)input * input_bytes;
      values[i] = DTYPE == FFN_FLOAT32 ? __ldca((const float *)at) : widen(DTYPE, __ldca((const uint16_t *)at));
    }
  }
};

// Where a thread lies in its block. Of those that share lines, some are in one warp, and the others form layers.
struct thread_place {
  int line, input;
  int lanes_shift;  // 2^lanes_shift lanes share lines

  __device__ explicit thread_place(const ffn_thin_plan &plan)
      : line(plan.lines_first ? threadIdx.x & ((1 << plan.line_shift) - 1) : threadIdx.x >> plan.input_shift),
        input(plan.lines_first ? threadIdx.x >> plan.line_shift : threadIdx.x & ((1 << plan.input_shift) - 1)),
        lanes_shift(plan.lines_first ? max(WARP_SHIFT - plan.line_shift, 0) : min(plan.input_shift, WARP_SHIFT)) {}
};

template <ffn_dtype DTYPE, int VECTORS>
DEVICE void multiply(const ffn_thin_plan &plan, own_lines<DTYPE, LINES> lines, own_lines<DTYPE, VECTORS> vectors,
                     int input, float (&sums)[LINES][VECTORS]) {
  constexpr int RUN = VECTORS == 1 ? 6 : 4;
  const int step = plan.splits << plan.input_shift;
  ROLLED
  for (; input < plan.k; input += RUN * step) {
    float a[RUN][LINES], b[RUN][VECTORS];
    UNROLL
    for (int i = 0; i < RUN; i++) {
      lines.read(a[i], min(input + i * step, plan.k - 1));
      vectors.read(b[i], min(input + i * step, plan.k - 1));
    }
    UNROLL
    for (int j = 0; j < LINES * VECTORS; j++) {
      float run = 0;
      UNROLL
      for (int i = 0; i < RUN; i++)
        if (input + i * step < plan.k) run = fmaf(a[i][j / VECTORS], b[i][j % VECTORS], run);
      sums[j / VECTORS][j % VECTORS] += run;
    }
  }
}

// Leaves them as parked[layer][which of a thread's sums][thread's line].
template <int VECTORS>
DEVICE void add_lanes_and_park(const ffn_thin_plan &plan, thread_place own, float (&sums)[LINES][VECTORS],
                               float *parked) {
  ROLLED
  for (int i = 0; i < own.lanes_shift; i++) {
    const int distance = 1 << (plan.lines_first ? i + plan.line_shift : i);
    UNROLL
    for (int j = 0; j < LINES * VECTORS; j++) (&sums[0][0])[j] += __shfl_xor_sync(~0U, (&sums[0][0])[j], distance);
  }
  if (own.input & ((1 << own.lanes_shift) - 1)) return;
  const int first = (own.input >> own.lanes_shift) * LINES * VECTORS;
  UNROLL
  for (int j = 0; j < LINES * VECTORS; j++) parked[((first + j) << plan.line_shift) + own.line] = (&sums[0][0])[j];
}

// Into the first layer.
DEVICE void add_layers(float *parked, int layers, int count) {
  ROLLED
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    float total = parked[i];
#pragma unroll 5
    for (int layer = 1; layer < layers; layer++) total += parked[layer * count + i];
    parked[i] = total;
  }
}

DEVICE float sum_of_splits(const ffn_thin_plan &plan, const float *own) {
  float total = *own;
#if __CUDA_ARCH__ >= 900
  float others[FFN_THIN_MOST_SPLITS] = {};
  UNROLL
  for (int split = 1; split < FFN_THIN_MOST_SPLITS && plan.splits > 1; split++)
    if (split < plan.splits) others[split] = *pointer_in_block(own, split);
  UNROLL
  for (int split = 1; split < FFN_THIN_MOST_SPLITS; split++) total += others[split];
#endif
  return total;
}

// Where a side is paired, its odd lines are up's. They are finished with gate's, which come just before.
template <int VECTORS>
DEVICE void finish(const ffn_product &p, const ffn_thin_plan &plan, const float *parked, int first_output) {
  const int side_by_side = 1 << plan.line_shift, to_up = side_by_side * (plan.lines.is_paired ? VECTORS : 1);
  ROLLED
  for (int i = threadIdx.x; i < LINES * VECTORS * side_by_side; i += blockDim.x) {
    const int thread = i & (side_by_side - 1), which = i >> plan.line_shift;
    const int line = which / VECTORS, vector = which % VECTORS;
    const bool is_up = (plan.lines.is_paired && line % 2) || (plan.vectors.is_paired && vector % 2);
    const int of_lines = first_output + (plan.lines.is_paired ? line / 2 : line) * side_by_side + thread;
    const int of_vectors = plan.vectors.is_paired ? vector / 2 : vector;
    if (is_up || of_lines >= plan.lines.outputs || of_vectors >= plan.vectors.outputs) continue;
    const float sum = sum_of_splits(plan, parked + i), up = p.paired ? sum_of_splits(plan, parked + i + to_up) : 0;
    finish_one(p, {}, plan.x_is_long ? of_lines : of_vectors, plan.x_is_long ? of_vectors : of_lines, sum, up);
  }
}

template <ffn_dtype DTYPE, int VECTORS>
static __global__ void __launch_bounds__(THREADS, ffn_thin_resident_blocks(VECTORS))
    thin(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_thin_plan plan) {
  extern __shared__ float parked[];
  const thread_place own(plan);
  const uint32_t split = blockIdx.x & (plan.splits - 1), tile = blockIdx.x >> (__ffs(plan.splits) - 1);
  const int first_output = (tile << plan.line_shift) * (plan.lines.is_paired ? LINES / 2 : LINES);
  const int input = (split << plan.input_shift) + own.input;
  const own_lines<DTYPE, LINES> lines(plan.lines, first_output + own.line, 1 << plan.line_shift);
  const own_lines<DTYPE, VECTORS> vectors(plan.vectors, 0, 1);
  if (plan.prefetches) lines.prefetch(input, plan.k, plan.splits << plan.input_shift);
  let_next_kernel_start(p.constant_weights);
  wait_for_earlier_kernels();

  float sums[LINES][VECTORS] = {};
  multiply(plan, lines, vectors, input, sums);
  add_lanes_and_park(plan, own, sums, parked);
  __syncthreads();
  const int layers = 1 << (plan.input_shift - own.lanes_shift);
  if (layers > 1) {
    add_layers(parked, layers, LINES * VECTORS << plan.line_shift);
    __syncthreads();
  }
#if __CUDA_ARCH__ >= 900
  if (plan.splits > 1) share_with_cluster();
#endif
  if (split == 0) finish<VECTORS>(p, plan, parked, first_output);
#if __CUDA_ARCH__ >= 900
  __syncwarp();
  if (plan.splits > 1) sync_cluster_relaxed();  // a block must outlive the reading of its sums
#endif
}

const void *ffn_thin_kernel(ffn_dtype dtype, int vectors) {
  return instance_for(dtype, [&](auto type) {
    return vectors == 1 ? thin<type.value, 1> : vectors == 2 ? thin<type.value, 2> : thin<type.value, 4>;
  });
}
