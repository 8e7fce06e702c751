// What becomes of the general kernel's sums. They pass through shared memory in rounds of 16 tokens of each warp, as
// parked[turn along k][token][weight row], in alternate buffers.
//
// A thread then has one column, so no alignment matters. It takes eight tokens at once, and tests each option once.
#pragma once

#include "gpu/general/tile.cuh"

constexpr int ROUND_TOKENS = FFN_GENERAL_FEW_TOKENS, BATCH = 8;

class general_output {
 public:
  // A split leaves both halves as they are.
  __device__ __forceinline__ general_output(const ffn_product &p, const ffn_general_plan &plan,
                                            const general_tile &tile)
      : p(p),
        plan(plan),
        tile(tile),
        pitch(computed_once(2 * ffn_general_half_width(&plan) + FFN_GENERAL_PADDING)),
        shift(log2_of(plan.splits > 1 ? 2 * ffn_general_half_width(&plan) : outputs_of_a_tile(p, plan))),
        own_column(thread() & ((1 << shift) - 1)) {}

  __device__ void prefetch_biases() const {
    for (int i = 0; i < 2 && column() < (int)p.n; i++) prefetch_addend(p.bias[i], tile.tokens.expert, column());
  }

  // Called by every consumer.
  __device__ __forceinline__ void finish(const warp_sums &sums, warp_place own, float *buffers) const {
    const destination to = find_destination();
    const int lane = threadIdx.x % WARP, own_line = own.input * lines() + (own.token ? ROUND_TOKENS : 0) + lane % 4 * 2;
    const int first_line = to.top ? (thread() >> shift) * BATCH : lines(),
              line_step = BATCH * CONSUMER_THREADS >> shift;
    const int own_place = computed_once(own_line * pitch + own.row + lane / 4);
    sync_some_threads(CONSUMER_THREADS);  // the buffers are free
    ROLLED
    for (int round = 0; round * ROUND_TOKENS < min(tile.tokens.count, plan.warp_tokens); round++) {
      float *parked = buffers + round % 2 * FFN_GENERAL_PARKED_FLOATS;
      park(sums, round, parked + own_place);
      sync_some_threads(CONSUMER_THREADS);
      ROLLED
      for (int line = first_line; line < lines(); line += line_step) {
        const int token = round * ROUND_TOKENS + (line < ROUND_TOKENS ? line : line - ROUND_TOKENS + plan.warp_tokens);
        if (token >= tile.tokens.count) break;
        batch values;
        add_turns(parked + line * pitch + own_column, to.alpha, to.biases[0], values);
        if (to.has_options) apply_options(parked + line * pitch + own_column, to, token, values);
        store(to, token, values);
      }
    }
  }

 private:
  using batch = float[BATCH];
  const ffn_product &p;
  const ffn_general_plan &plan;
  const general_tile &tile;
  int pitch, shift, own_column;  // the threads have 2^shift columns side by side

  // Of the thread's column.
  struct destination {
    const char *top;  // NULL if it does not exist
    int64_t row_bytes;
    ffn_dtype dtype;
    float alpha, biases[2];
    bool has_options;
  };

  DEVICE int thread() { return threadIdx.x - FFN_GENERAL_PRODUCERS; }
  __device__ int lines() const { return plan.token_warps * ROUND_TOKENS; }
  __device__ int column() const { return tile.column + own_column; }
  __device__ int64_t row_of(int token) const { return tile.tokens.out_row(min(token, tile.tokens.count - 1)); }

  // Adding -0 changes nothing.
  __device__ __forceinline__ destination find_destination() const {
    if (plan.splits > 1) {
      const int64_t stride = plan.tiles << shift;
      const float *top = plan.split_sums + tile.split * p.m * stride + (tile.number << shift) + own_column;
      return {(const char *)top, stride * (int64_t)sizeof(float), FFN_FLOAT32, 1, {-0.0F}};
    }
    if (column() >= (int)p.n) return {};
    const auto bias = [&](int i) { return add(-0.0F, 1, p.bias[i], tile.tokens.expert, column()); };
    return {ffn_element(p.out, p.out_dtype, column()),
            p.out_stride * ffn_dtype_bytes(p.out_dtype),
            p.out_dtype,
            p.alpha,
            {bias(0), bias(1)},
            p.activates || p.residual.data};
  }

  __device__ __forceinline__ void park(const warp_sums &sums, int round, float *own) const {
    const int half_width = ffn_general_half_width(&plan);
    with_constant<0, MOST_OCTETS / 2 - 1>(round, [&](auto known) {  // registers cannot be indexed
      UNROLL
      for (int i = 0; i < 16; i++) {
        const int half = i / 8, octet = i / 4 % 2;
        own[(8 * octet + i % 2) * pitch + half * half_width + i / 2 % 2 * 8] =
            sums[half][2 * known.value + octet][i % 4];
      }
    });
  }

  // The operations here and below are those of finish_one, and so are the bits.
  __device__ __forceinline__ void add_turns(const float *parked, float alpha, float bias, batch &sums) const {
    UNROLL
    for (int i = 0; i < BATCH; i++) sums[i] = parked[i * pitch];
    ROLLED
    for (int turn = 1; turn < plan.input_warps; turn++) {
      parked += lines() * pitch;
      UNROLL
      for (int i = 0; i < BATCH; i++) sums[i] += parked[i * pitch];
    }
    change_each(sums, [&](float sum) { return alpha * sum + bias; });
  }

  __device__ __forceinline__ void apply_options(const float *parked, const destination &to, int token,
                                                batch &values) const {
    batch ups;
    if (p.paired) add_turns(parked + ffn_general_half_width(&plan), to.alpha, to.biases[1], ups);
    if (p.paired && is_swiglu(p.gate))
      apply_swiglu(values, ups);
    else if (p.activates)
      activate_half(p.gate, p.paired, values, ups);
    if (!p.residual.data) return;
    UNROLL
    for (int i = 0; i < BATCH; i++) values[i] = add(values[i], p.beta, p.residual, row_of(token + i), column());
  }

  __device__ __forceinline__ void store(const destination &to, int token, const batch &values) const {
    const int count = tile.tokens.count - token;
    const auto store_as = [&](ffn_dtype dtype) INLINED {
      const char *target = to.top + (tile.tokens.first + token) * to.row_bytes;
      UNROLL
      for (int i = 0; i < BATCH; i++, target = computed_once(target + to.row_bytes)) {
        __builtin_assume(__isGlobal(target));
        if (i < count) store_element(dtype, (char *)target, 0, values[i]);
      }
    };
    if (tile.tokens.order) {
      UNROLL
      for (int i = 0; i < BATCH; i++)
        if (i < count) store_element(to.dtype, (char *)to.top + row_of(token + i) * to.row_bytes, 0, values[i]);
    } else if (to.dtype == FFN_FLOAT32) {
      store_as(FFN_FLOAT32);
    } else if (to.dtype == FFN_FLOAT16) {
      store_as(FFN_FLOAT16);
    } else {
      store_as(FFN_BFLOAT16);
    }
  }
};
