// Native weights that the other tensor-core kernels cannot take: float32 and mixed types, lines at any address, and few
// outputs with a long k. Bound by reading the weights, or else by reading shared memory a pair at a time.
//
// A block has one tile and one split of k. All its threads copy stages ahead, as the operands lie (see panels.cuh). A
// warp multiplies 16 rows of each half by up to 64 tokens, and adds its products in order of k. Warps that share rows
// and tokens take turns along k, and are added in order. So are the splits, by a second kernel.
#include "gpu/device/epilogue.cuh"
#include "gpu/general/panels.cuh"

constexpr int HALF = FFN_GENERAL_WARP_ROWS, MOST_OCTETS = FFN_GENERAL_MANY_TOKENS / 8;
using warp_sums = float[2][MOST_OCTETS][4];
using warp_views = lane_view[FFN_PANELS];

// One step, from `input`, which counts in eights.
template <ffn_dtype DTYPE, bool IN_WORDS, int OCTETS>
DEVICE void multiply_pairs_of(warp_sums &sums, const warp_views &views, uint32_t stage, int input) {
  uint4 weights[2];
  UNROLL
  for (int half = 0; half < 2; half++) {
    const auto pair = [&](int i) { return views[half].bits<IN_WORDS>(stage, i % 2, input + i / 2); };
    weights[half] = {pair(0), pair(1), pair(2), pair(3)};
  }
  UNROLL
  for (int octet = 0; octet < OCTETS; octet++) {
    const auto pair = [&](int i) { return views[FFN_X_PANEL].bits<IN_WORDS>(stage, octet, input + i); };
    const uint32_t low = pair(0), high = pair(1);
    UNROLL
    for (int half = 0; half < 2; half++) multiply_16x8<DTYPE>(sums[half][octet], weights[half], low, high);
  }
}

template <ffn_dtype X, ffn_dtype WEIGHTS, int OCTETS>
DEVICE void multiply_planes_of(warp_sums &sums, const warp_views &views, uint32_t stage, int input) {
  planes<WEIGHTS, 4> weights[2];
  UNROLL
  for (int i = 0; i < 8; i++) views[i / 4].split_into(weights[i / 4], i % 4, stage, i % 2, input + i / 2 % 2);
  UNROLL
  for (int octet = 0; octet < OCTETS; octet += 2) {
    planes<X, 2> x[2];
    UNROLL
    for (int i = 0; i < 4; i++) views[FFN_X_PANEL].split_into(x[i / 2], i % 2, stage, octet + i / 2, input + i % 2);
    multiply_planes(weights, x, [&](int half, int later) { return sums[half][octet + later]; });
  }
}

// The total of a warp's earlier runs, which keeps a long float32 sum within its bound.
struct earlier_runs {
  static constexpr int COUNT = sizeof(warp_sums) / sizeof(float);
  float totals[COUNT];
  bool exist = false;

  __device__ __forceinline__ void add_to(warp_sums &sums) const {
    if (!exist) return;
    UNROLL
    for (int i = 0; i < COUNT; i++) (&sums[0][0][0])[i] += totals[i];
  }

  __device__ __forceinline__ void take(warp_sums &sums) {
    add_to(sums);
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      totals[i] = (&sums[0][0][0])[i];
      (&sums[0][0][0])[i] = 0;
    }
    exist = true;
  }
};

// A warp's place in its block.
struct warp_place {
  int input, row, token;

  __device__ warp_place(const ffn_general_plan &plan, uint32_t warp)
      : input(warp % plan.input_warps),
        row(warp / plan.input_warps % plan.row_warps * HALF),
        token(warp / plan.input_warps / plan.row_warps * plan.warp_tokens) {}
};

template <ffn_dtype DTYPE, int OCTETS>
DEVICE void multiply_stage(const ffn_product &p, const ffn_general_plan &plan, warp_sums &sums, const warp_views &views,
                           uint32_t stage, int first_step, int inputs) {
  const auto for_each_step = [&](auto multiply) INLINED {
    ROLLED
    for (int input = 2 * first_step; 8 * input < inputs; input += 2 * plan.input_warps)
      multiply(sums, views, stage, input);
  };
  if constexpr (DTYPE == FFN_FLOAT32)
    with_plane_types(p, [&](auto x, auto weights) INLINED {
      for_each_step(multiply_planes_of<decltype(x)::value, decltype(weights)::value, OCTETS>);
    });
  else if (plan.in_words)
    for_each_step(multiply_pairs_of<DTYPE, true, OCTETS>);
  else
    for_each_step(multiply_pairs_of<DTYPE, false, OCTETS>);
}

struct general_tile : block_tile {
  uint32_t split = 0;

  __device__ general_tile(const ffn_product &p, const ffn_general_plan &plan) {
    constexpr int BAND = 16;
    const int most_tokens = plan.token_warps * plan.warp_tokens;
    if (p.groups.experts) {
      block_tile::operator=(tile_of_block<true>(p, most_tokens, outputs(p, plan)));
      return;
    }
    const tile_position tile = tile_at(blockIdx.x / plan.splits, plan.token_tiles, plan.tiles, BAND);
    tokens = dense_span(p, (int64_t)tile.row * most_tokens, most_tokens);
    column = tile.column;
    split = blockIdx.x % plan.splits;
  }

  DEVICE int outputs(const ffn_product &p, const ffn_general_plan &plan) {
    return 2 * ffn_general_half_width(&plan) / ffn_weight_count(&p);
  }
};

DEVICE tile_panel panel_of(const ffn_product &p, const ffn_general_plan &plan, const general_tile &tile, int which,
                           const int32_t *gathered) {
  const ffn_panel &panel = plan.panels[which];
  if (which == FFN_X_PANEL && tile.tokens.order) return {panel, panel.begin, tile.tokens.count, gathered};
  if (which == FFN_X_PANEL) return {panel, panel.begin + tile.tokens.first * panel.row_bytes, tile.tokens.count};
  const int half_width = ffn_general_half_width(&plan);
  const int row = (int)first_row_of_half(p, which, tile.column * general_tile::outputs(p, plan), half_width);
  const char *origin = panel.begin + tile.tokens.expert * panel.expert_bytes + row * panel.row_bytes;
  return {panel, origin, min((int)p.n - row, half_width)};
}

// Leaves a warp's sums in shared memory, as parked[warp][token][weight row].
DEVICE void park_sums(const warp_sums &sums, int tokens, float *own) {
  const int lane = threadIdx.x % WARP;
  own += lane % 4 * 2 * FFN_GENERAL_SUMS_PITCH + lane / 4;
  UNROLL
  for (int octet = 0; octet < MOST_OCTETS && 8 * octet < tokens; octet++) {
    UNROLL
    for (int i = 0; i < 8; i++)
      own[(8 * octet + i % 2) * FFN_GENERAL_SUMS_PITCH + i / 2 * 8] = sums[i / 4][octet][i % 4];
  }
}

// Four columns of both halves, for one token.
struct both_halves {
  four at[2] = {};

  __device__ void add(four first, four second) {
    UNROLL
    for (int i = 0; i < 4; i++) at[0].at[i] += first.at[i], at[1].at[i] += second.at[i];
  }
};

DEVICE void add_warps_and_finish(const ffn_product &p, const ffn_general_plan &plan, const general_tile &tile,
                                 const float *parked) {
  const int half_width = ffn_general_half_width(&plan), warp_floats = plan.warp_tokens * FFN_GENERAL_SUMS_PITCH;
  const uint32_t fours = half_width / 4, column = threadIdx.x % fours * 4;
  const int first_output = tile.column * general_tile::outputs(p, plan) + column;
  const bool only_stores = !p.activates && p.alpha == 1 && !ffn_has_addend(&p);
  ROLLED
  for (int token = threadIdx.x / fours; token < tile.tokens.count; token += FFN_GENERAL_THREADS / fours) {
    const int token_warp = token >= plan.warp_tokens,
              first_warp = (token_warp * plan.row_warps + column / HALF) * plan.input_warps;
    const float *sums = parked + first_warp * warp_floats +
                        (token - token_warp * plan.warp_tokens) * FFN_GENERAL_SUMS_PITCH + column % HALF;
    both_halves total;
    ROLLED
    for (int i = 0; i < plan.input_warps; i++, sums += warp_floats) total.add(*(four *)sums, *(four *)(sums + HALF));
    const int64_t row = tile.split * p.m + tile.tokens.first + token;
    if (plan.splits > 1) {
      ((both_halves *)plan.split_sums)[(row * plan.tiles + tile.column) * fours + column / 4] = total;
    } else if (only_stores) {  // with a short k, finish_halves would take most of the time
      const char *target = ffn_element(p.out, p.out_dtype, tile.tokens.out_row(token) * p.out_stride + first_output);
      UNROLL
      for (int half = 0; half < 2; half++)
        store_four(p.out_dtype, ffn_element(target, p.out_dtype, half * half_width), total.at[half],
                   (int)p.n - first_output - half * half_width);
    } else {
      finish_halves(p, tile.tokens, token, first_output, half_width, total.at[0], total.at[1]);
    }
  }
}

template <ffn_dtype DTYPE>
static __global__ void __launch_bounds__(FFN_GENERAL_THREADS, ffn_general_resident_blocks(DTYPE == FFN_FLOAT32))
    general(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_general_plan plan) {
  extern __shared__ __align__(16) char shared[];
  __shared__ int32_t gathered[FFN_GENERAL_MOST_TOKENS];
  static_assert(sizeof gathered + sizeof(ffn_group_table) <= FFN_GENERAL_STATIC_BYTES);
  let_next_kernel_start(false);
  const general_tile tile(p, plan);
  if (tile.tokens.count == 0) return;
  if (tile.tokens.order && threadIdx.x < tile.tokens.count)
    gathered[threadIdx.x] = (int32_t)tile.tokens.x_row(p, threadIdx.x);
  __syncthreads();

  const int warp = warp_index();
  const warp_place own(plan, warp);
  const auto panel = [&](int which) { return panel_of(p, plan, tile, which, gathered); };
  const warp_views views = {{panel(0), own.row}, {panel(1), own.row}, {panel(FFN_X_PANEL), own.token}};
  const quick_copier copiers[] = {{panel(0), plan.depth}, {panel(1), plan.depth}, {panel(FFN_X_PANEL), plan.depth}};
  const int own_tokens = own.row < panel(0).rows ? min(tile.tokens.count - own.token, plan.warp_tokens) : 0;
  const int begin = (int)(tile.split * plan.split_inputs), end = (int)ffn_min(begin + plan.split_inputs, p.k);
  const auto stage = [&](uint32_t turn) {
    return shared_address(shared) + turn % FFN_GENERAL_STAGES * plan.stage_bytes;
  };

  // A turn copies one stage, and multiplies the one that was copied LAG turns before.
  constexpr int LAG = FFN_GENERAL_STAGES - 1;
  warp_sums sums = {};
  earlier_runs earlier;
  ROLLED
  for (int turn = 0, copied = begin; copied - LAG * plan.depth < end; turn++, copied += plan.depth) {
    wait_for_copies<LAG - 1>();
    __syncthreads();
    if (copied >= plan.safe_from && copied + plan.depth <= min(end, plan.safe_until)) {
      UNROLL
      for (int which = 0; which < FFN_PANELS; which++) copiers[which].copy(plan.panels[which], stage(turn), copied);
    } else {
      ROLLED
      for (int which = 0; which < FFN_PANELS && copied < end; which++)
        panel(which).copy_with_care(stage(turn), copied, min(end - copied, plan.depth), plan.depth);
    }
    commit_copies();
    if (turn < LAG || own_tokens <= 0) continue;
    const int inputs = min(end - copied + LAG * plan.depth, plan.depth);
    const int inputs_done = (turn - LAG) * plan.depth,
              run_inputs = FFN_GENERAL_RUN_STEPS * FFN_GENERAL_STEP * plan.input_warps;
    if (DTYPE == FFN_FLOAT32 && inputs_done > 0 && (inputs_done & (run_inputs - 1)) == 0) earlier.take(sums);
    if (own_tokens <= FFN_GENERAL_FEW_TOKENS)
      multiply_stage<DTYPE, FFN_GENERAL_FEW_TOKENS / 8>(p, plan, sums, views, stage(turn - LAG), own.input, inputs);
    else
      multiply_stage<DTYPE, MOST_OCTETS>(p, plan, sums, views, stage(turn - LAG), own.input, inputs);
  }

  earlier.add_to(sums);
  __syncthreads();
  park_sums(sums, min(tile.tokens.count - own.token, plan.warp_tokens),
            (float *)shared + warp * plan.warp_tokens * FFN_GENERAL_SUMS_PITCH);
  __syncthreads();
  add_warps_and_finish(p, plan, tile, (const float *)shared);
}

static __global__ void __launch_bounds__(FFN_GENERAL_THREADS)
    add_splits(const __grid_constant__ ffn_product p, const __grid_constant__ ffn_general_plan plan) {
  const uint32_t half_width = ffn_general_half_width(&plan), fours = half_width / 4, row_items = plan.tiles * fours;
  const uint32_t item = blockIdx.x * blockDim.x + threadIdx.x, items = (uint32_t)p.m * row_items;
  let_next_kernel_start(true);  // it has started only now that all work before its product has ended
  wait_for_earlier_kernels();
  if (item >= items) return;
  const both_halves *sums = (const both_halves *)plan.split_sums + item;
  both_halves total;
#pragma unroll 8
  for (uint32_t split = 0; split < plan.splits; split++)
    total.add(sums[split * items].at[0], sums[split * items].at[1]);
  const uint32_t column = item % row_items / fours * general_tile::outputs(p, plan) + item % fours * 4;
  finish_halves(p, {0, (int)p.m}, item / row_items, column, half_width, total.at[0], total.at[1]);
}

const void *ffn_general_kernel(ffn_dtype dtype) {
  return instance_for(dtype, [](auto type) { return general<type.value>; });
}

const void *ffn_add_splits_kernel(void) { return (const void *)add_splits; }
