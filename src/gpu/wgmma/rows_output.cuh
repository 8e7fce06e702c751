// What becomes of sums that lie in shared memory. A thread takes the same eight columns of both halves.
#pragma once

#include "gpu/wgmma/passes.cuh"
#include "gpu/wgmma/splits.cuh"

// For finish_in_registers.
template <ffn_dtype DTYPE>
struct chunk_output {
  using eight = float[FFN_CHUNK_ELEMENTS];
  const ffn_product &p;
  int32_t expert;
  int row, column, half_width;

  __device__ int column_of(int half) const { return (int)first_row_of_half(p, half, column, half_width); }

  __device__ __forceinline__ void add_bias(eight &sums, int half) const {
    if (column_of(half) >= (int)p.n) return;
    const ffn_addend &bias = bias_of_half(p, half);
    const int64_t first = expert * bias.row_stride + column_of(half) * bias.column_stride;
    const auto add_from = [&](ffn_dtype dtype) {
      UNROLL
      for (int i = 0; i < FFN_CHUNK_ELEMENTS; i++)
        sums[i] += load_element(dtype, bias.data, first + i * bias.column_stride);
    };
    if (bias.dtype == FFN_FLOAT32)
      add_from(FFN_FLOAT32);
    else
      add_from(DTYPE);
  }

  __device__ __forceinline__ uint4 residual_at(int at) const {
    return at < (int)p.n ? *residual_column(p, at).template at<uint4>(row) : uint4{};
  }

  __device__ __forceinline__ void add_residual(eight &values, int half) const {
    if (column_of(half) >= (int)p.n) return;
    add_residual_square<DTYPE>(p, *residual_column(p, column_of(half)).template at<uint4>(row), values);
  }

  __device__ __forceinline__ void store_at(const eight &values, int at) const {
    if (at < (int)p.n) *matrix_column(p.out, p.out_stride, at).at<uint4>(row) = narrow_square<DTYPE>(values);
  }

  __device__ __forceinline__ void store(const eight &values, int half) const { store_at(values, column_of(half)); }
};

// Asks for what finish_rows would otherwise wait for. `column` is the tile's first.
DEVICE void prefetch_for_rows(const ffn_product &p, const ffn_wgmma_plan &plan, const row_span &tokens, int column,
                              consumers team) {
  constexpr int PIECE = 32, PIECES = FFN_WGMMA_MAX_WIDTH / PIECE;  // no longer than a cache line
  const int offset = team.own() % PIECES * PIECE;
  if (!plan.scales_or_adds || offset >= plan.tile_outputs || column + offset >= (int)p.n) return;
  prefetch_addend(p.bias[0], tokens.expert, column + offset);
  prefetch_addend(p.bias[1], tokens.expert, column + offset);
  ROLLED
  for (int token = team.own() / PIECES; !tokens.order && token < tokens.count; token += team.threads / PIECES)
    prefetch_addend(p.residual, tokens.first + token, column + offset);
}

// Calls visit(token, column, its two fours in each half) for the thread's share of the rows. A half has so many
// `chunks` of the output.
template <class Visit>
DEVICE void for_each_chunk(const sum_rows &rows, int column, uint32_t chunks, consumers team, Visit visit) {
  const int first_token = team.own() / chunks, tokens_at_once = team.threads / chunks;
  const int offset = team.own() % chunks * FFN_CHUNK_ELEMENTS;
  if (first_token >= tokens_at_once) return;
  ROLLED
  for (int token = first_token; token < rows.tokens.count; token += tokens_at_once) {
    const four *own = (const four *)(rows.data + token * rows.pitch + offset);
    visit(token, column + offset, own, own + 2 * chunks);
  }
}

// A residual takes far longer to come than to add. So a thread asks for that of two tokens at once.
template <ffn_dtype DTYPE>
DEVICE void store_with_residual(const ffn_product &p, const sum_rows &rows, int first_column, uint32_t chunks,
                                consumers team) {
  constexpr int AT_ONCE = 2;
  const int step = team.threads / chunks, offset = team.own() % chunks * FFN_CHUNK_ELEMENTS;
  const int half_width = chunks * FFN_CHUNK_ELEMENTS, column = first_column + offset;
  const auto output = [&](int token) { return chunk_output<DTYPE>{p, 0, (int)rows.tokens.first + token}; };
  if (team.own() / chunks >= step) return;
  ROLLED
  for (int first = team.own() / chunks; first < rows.tokens.count; first += AT_ONCE * step) {
    uint4 residuals[AT_ONCE][2];
    UNROLL
    for (int i = 0; i < 2 * AT_ONCE; i++) {
      const int token = first + i / 2 * step;
      residuals[i / 2][i % 2] =
          output(token).residual_at(token < rows.tokens.count ? column + i % 2 * half_width : INT_MAX);
    }
    UNROLL
    for (int i = 0; i < 2 * AT_ONCE; i++) {
      const int token = first + i / 2 * step, half = i % 2;
      if (token >= rows.tokens.count) break;
      float values[FFN_CHUNK_ELEMENTS];
      UNROLL
      for (int j = 0; j < FFN_CHUNK_ELEMENTS; j += 4)
        load_run<FFN_FLOAT32, 4>(rows.data, token * rows.pitch + half * half_width + offset + j, values + j);
      add_residual_square<DTYPE>(p, residuals[i / 2][half], values);
      output(token).store_at(values, column + half * half_width);
    }
  }
}

// Every warp pays for each option that it tests, so the usual ways have loops of their own.
template <ffn_dtype DTYPE, bool HAS_SPARE_REGISTERS>
DEVICE void finish_rows(const ffn_product &p, const ffn_wgmma_plan &plan, const sum_rows &rows, int first_column,
                        uint32_t chunks, consumers team) {
  using eight = float[FFN_CHUNK_ELEMENTS];
  const int half_width = chunks * FFN_CHUNK_ELEMENTS;
  const auto in_whole_chunks = [&](auto finish) INLINED {
    for_each_chunk(
        rows, first_column, chunks, team, [&](int token, int column, const four *first, const four *second) INLINED {
          eight sums[2];
          UNROLL
          for (int i = 0; i < 4; i++)
            load_run<FFN_FLOAT32, 4>(i < 2 ? first : second, i % 2 * 4, &sums[i / 2][i % 2 * 4]);
          finish(chunk_output<DTYPE>{p, rows.tokens.expert, (int)rows.tokens.out_row(token), column, half_width},
                 sums[0], sums[1]);
        });
  };
  // Addresses that were worked out before the loop, for every option, would spill.
  if (!plan.has_whole_chunks) {
    for_each_chunk(
        rows, first_column, chunks, team, [&](int token, int column, const four *first, const four *second) INLINED {
          ROLLED
          for (int i = 0; i < 2; i++)
            finish_halves(p, rows.tokens, token, (int)known_from_here(column + 4 * i), half_width, first[i], second[i]);
        });
  } else if (!p.activates && !plan.scales_or_adds) {
    in_whole_chunks([&](const chunk_output<DTYPE> &output, eight &first, eight &second) {
      output.store_at(first, output.column);
      output.store_at(second, output.column + half_width);
    });
  } else if (HAS_SPARE_REGISTERS && plan.adds_only_residual) {
    if constexpr (HAS_SPARE_REGISTERS) store_with_residual<DTYPE>(p, rows, first_column, chunks, team);
  } else if (p.paired && is_swiglu(p.gate) && !plan.scales_or_adds) {
    in_whole_chunks([&](const chunk_output<DTYPE> &output, eight &gate, eight &up) {
      apply_swiglu(gate, up);
      output.store_at(gate, output.column);
    });
  } else {
    in_whole_chunks([&](chunk_output<DTYPE> output, eight &first, eight &second) INLINED {
      output.column = known_from_here(output.column);
      finish_in_registers<DTYPE>(p, plan, output, first, second, FFN_CHUNK_ELEMENTS);
    });
  }
}
