// How the general kernel's operands reach a stage, and how lanes find them there.
//
// A staged line is the aligned chunks that cover it, so the line itself may start anywhere in the first. Eight lines
// later it starts at the same place again. Lines are padded to an odd number of chunks, for the sake of the banks.
#pragma once

#include "gpu/device/planes.cuh"
#include "gpu/general/parameters.h"

// A chunk that reaches beyond an end of its operand.
static __device__ __noinline__ void copy_by_halves(const ffn_panel &panel, uint32_t target, const char *chunk,
                                                   int bytes) {
  const auto half = [&](int i) -> uint32_t {
    return i < bytes && chunk + i >= panel.begin ? *(const uint16_t *)(chunk + i) : 0;
  };
  const auto word = [&](int i) { return half(i) | half(i + 2) << 16; };
  in_shared<uint4>(target) = {word(0), word(4), word(8), word(12)};
}

// A tile's rows of one operand.
struct tile_panel {
  const ffn_panel &panel;
  const char *origin;
  int rows;
  const int32_t *gathered = nullptr;  // each row's number, if they are not in order

  __device__ int64_t line_bytes() const { return panel.transposed ? panel.input_bytes : panel.row_bytes; }
  __device__ uint32_t shift(int line) const { return (uintptr_t)(origin + line * line_bytes()) % FFN_CHUNK_BYTES; }

  // A thread copies one chunk of each of its lines.
  __device__ uint32_t own_line() const { return threadIdx.x / panel.chunks; }
  __device__ uint32_t own_chunk() const { return threadIdx.x % panel.chunks * FFN_CHUNK_BYTES; }

  // Called by every thread. Starts to copy `inputs` from `first` on, and zeros up to `depth`.
  __device__ __forceinline__ void copy_with_care(uint32_t stage, int64_t first, int inputs, int depth) const {
    const uint32_t own_line = this->own_line(), at = own_chunk();
    const int lines = panel.transposed ? depth : rows, step = panel.lines_at_once;
    if (own_line >= step || rows <= 0) return;
    const char *start = origin + first * panel.input_bytes;
    uint32_t target = stage + panel.offset + own_line * panel.pitch + at;
    const int length = (panel.transposed ? rows : inputs) * panel.element_bytes;
    ROLLED
    for (int line = own_line; line < lines; line += step, target += step * panel.pitch) {
      const char *source = start + (gathered ? gathered[line] : line) * line_bytes();
      const char *chunk = start_of_chunk(source) + at;
      const bool exists = !panel.transposed || line < inputs;
      const int bytes = exists ? min(max((int)(source - chunk) + length, 0), FFN_CHUNK_BYTES) : 0;
      if (bytes == 0)
        in_shared<uint4>(target) = {};
      else if (chunk >= panel.begin && chunk + FFN_CHUNK_BYTES <= panel.end)
        copy_async(target, chunk, bytes);
      else
        copy_by_halves(panel, target, chunk, bytes);
    }
  }
};

// The same for whole stages of rows in order, far enough from the operand's ends.
struct quick_copier {
  const char *source;
  uint32_t target, end;  // in a stage

  __device__ quick_copier(const tile_panel &tile, int depth) {
    const ffn_panel &panel = tile.panel;
    const bool takes_part = tile.own_line() < panel.lines_at_once && tile.rows > 0;
    source = tile.origin + tile.own_line() * tile.line_bytes() + tile.own_chunk();
    target = panel.offset + tile.own_line() * panel.pitch + tile.own_chunk();
    end = takes_part ? panel.offset + (panel.transposed ? depth : tile.rows) * panel.pitch : 0;
  }

  __device__ __forceinline__ void copy(const ffn_panel &panel, uint32_t stage, int first) const {
    const char *from = source + first * panel.input_bytes;
    ROLLED
    for (uint32_t to = stage + target; to < stage + end; to += panel.target_step, from += panel.source_step)
      copy_async(to, start_of_chunk(from), FFN_CHUNK_BYTES);
  }
};

// Where a lane finds its pairs of the tensor cores' fragments. Rows that do not exist are stale; their sums are
// dropped.
struct lane_view {
  uint32_t first, to_second;    // of the two elements of its first pair
  uint32_t to_rows, to_inputs;  // from a pair to that of 8 rows or inputs later

  // `row` is the warp's first.
  __device__ lane_view(const tile_panel &tile, int row) {
    const ffn_panel &panel = tile.panel;
    const int lane = threadIdx.x % WARP, input = lane % 4 * 2;
    row += lane / 4;
    const int line = panel.transposed ? input : row, element = panel.transposed ? row : input;
    first = panel.offset + line * panel.pitch + tile.shift(line) + element * panel.element_bytes;
    to_second = panel.transposed ? panel.pitch + tile.shift(line + 1) - tile.shift(line) : panel.element_bytes;
    to_rows = 8 * (panel.transposed ? panel.element_bytes : panel.pitch);
    to_inputs = 8 * (panel.transposed ? panel.pitch : panel.element_bytes);
  }

  // Both count in eights.
  __device__ uint32_t address(uint32_t stage, int row, int input) const {
    return stage + first + row * to_rows + input * to_inputs;
  }

  template <bool IN_WORDS>
  __device__ uint32_t bits(uint32_t stage, int row, int input) const {
    if (IN_WORDS) return in_shared<uint32_t>(address(stage, row, 0) + input * FFN_CHUNK_BYTES);
    const uint32_t at = address(stage, row, input);
    return __byte_perm(in_shared<uint16_t>(at), in_shared<uint16_t>(at + to_second), 0x5410);
  }

  template <ffn_dtype DTYPE, int PAIRS>
  __device__ void split_into(planes<DTYPE, PAIRS> &to, int pair, uint32_t stage, int row, int input) const {
    const uint32_t at = address(stage, row, input);
    if (DTYPE == FFN_FLOAT32)
      to.split(pair, in_shared<float>(at), in_shared<float>(at + to_second));
    else
      to.split(pair, bits<false>(stage, row, input));
  }
};
