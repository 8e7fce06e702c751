// How the general kernel's operands reach a stage, and how lanes find them there.
//
// A staged line is the aligned chunks that cover it, so the line itself may start anywhere in the first. Eight lines
// later it starts at the same place again. Lines are padded to an odd number of chunks, for the sake of the banks.
#pragma once

#include "gpu/device/planes.cuh"
#include "gpu/general/tile.cuh"

// A chunk that reaches beyond an end of its operand.
DEVICE void copy_by_halves(const ffn_panel &panel, uint32_t target, const char *chunk, int bytes) {
  ROLLED
  for (int i = 0; i < FFN_CHUNK_BYTES; i += 2)
    in_shared<uint16_t>(target + i) = i < bytes && chunk + i >= panel.begin ? *(const uint16_t *)(chunk + i) : 0;
  __threadfence_block();  // the stage's barrier waits only for asynchronous copies
}

// A tile's rows of one operand. Each producer copies one chunk of each of its lines.
struct tile_panel {
  const ffn_panel &panel;
  const char *origin;
  int rows;

  __device__ uint32_t own_line() const { return threadIdx.x * panel.by_chunks >> 16; }
  __device__ uint32_t own_chunk() const { return (threadIdx.x - own_line() * panel.chunks) * FFN_CHUNK_BYTES; }
  __device__ bool takes_part() const { return own_line() < panel.lines_at_once && rows > 0; }
  __device__ uint32_t own_target(uint32_t stage) const {
    return stage + panel.offset + own_line() * panel.pitch + own_chunk();
  }

  // Starts to copy `inputs` from `first` on, and zeros up to `depth`. line_of(i) is the number of the tile's line i.
  template <class LineOf>
  __device__ __forceinline__ void copy_with_care(uint32_t stage, int first, int inputs, int depth,
                                                 LineOf line_of) const {
    if (!takes_part()) return;
    const int lines = panel.transposed ? depth : rows,
              length = (panel.transposed ? rows : inputs) * panel.element_bytes;
    const char *start = origin + first * panel.input_bytes;
    uint32_t target = own_target(stage);
#pragma unroll 2
    for (int line = own_line(); line < lines; line += panel.lines_at_once, target += panel.target_step) {
      const char *source = start + line_of(line) * panel.line_bytes, *chunk = start_of_chunk(source) + own_chunk();
      const bool exists = !panel.transposed || line < inputs;
      const int bytes = exists ? min(max((int)(source - chunk) + length, 0), FFN_CHUNK_BYTES) : 0;
      if (bytes == 0) chunk = start_of_chunk(panel.begin + FFN_CHUNK_BYTES - 1);  // which is not read
      if (bytes == 0 || (chunk >= panel.begin && chunk + FFN_CHUNK_BYTES <= panel.end))
        copy_async(target, chunk, bytes);
      else
        copy_by_halves(panel, target, chunk, bytes);
    }
  }
};

// The same for whole stages of lines in order, far enough from the operand's ends.
class quick_copier {
  const char *first_source;
  uint32_t first_target;
  int copies;

 public:
  __device__ quick_copier(const tile_panel &tile, int depth) {
    const ffn_panel &panel = tile.panel;
    const int lines_left = (panel.transposed ? depth : tile.rows) - (int)tile.own_line();
    first_source = computed_once(tile.origin + tile.own_line() * panel.line_bytes + tile.own_chunk());
    first_target = computed_once(tile.own_target(0));
    copies = tile.takes_part() && lines_left > 0 ? units_in(lines_left, panel.lines_at_once) : 0;
  }

  // A copy holds up the next that uses its registers, so several addresses are worked out together.
  __device__ __forceinline__ void copy(const ffn_panel &panel, uint32_t stage, int first) const {
    constexpr int TOGETHER = 5;  // the usual 64 lines of nine chunks
    const char *source = first_source + first * panel.input_bytes;
    uint32_t target = first_target + stage;
    ROLLED
    for (int left = copies; left > 0;
         left -= TOGETHER, source += TOGETHER * panel.source_step, target += TOGETHER * panel.target_step) {
      UNROLL
      for (int i = 0; i < TOGETHER; i++)
        if (i < left)
          copy_async(target + i * panel.target_step, start_of_chunk(source + i * panel.source_step), FFN_CHUNK_BYTES);
    }
  }
};

DEVICE tile_panel panel_of(const ffn_product &p, const ffn_general_plan &plan, const general_tile &tile, int which) {
  const ffn_panel &panel = plan.panels[which];
  if (which == FFN_X_PANEL)
    return {panel, panel.begin + (p.groups.experts ? 0 : tile.tokens.first * panel.row_bytes), tile.tokens.count};
  const int half_width = ffn_general_half_width(&plan), row = (int)first_row_of_half(p, which, tile.column, half_width);
  const char *origin = panel.begin + tile.tokens.expert * panel.expert_bytes + row * panel.row_bytes;
  return {panel, origin, min((int)p.n - row, half_width)};
}

// Where a lane finds its pairs of the tensor cores' fragments, in any tile of one expert. Rows that do not exist are
// stale; their sums are dropped.
struct lane_view {
  uint32_t first, to_second;    // of the two elements of its first pair
  uint32_t to_rows, to_inputs;  // from a pair to that of 8 rows or inputs later

  lane_view() = default;

  // `row` is the warp's first. A pair is two neighbouring inputs, or two that are four `apart`.
  __device__ lane_view(const ffn_panel &panel, int32_t expert, int row, bool apart) {
    const uint32_t origin = (uint32_t)(uintptr_t)panel.begin + expert * (uint32_t)panel.expert_bytes;
    const auto shift = [&](int line) { return (origin + line * (uint32_t)panel.line_bytes) % FFN_CHUNK_BYTES; };
    const int lane = threadIdx.x % WARP, input = lane % 4 * (apart ? 1 : 2), second = apart ? 4 : 1;
    row += lane / 4;
    const int line = panel.transposed ? input : row, element = panel.transposed ? row : input;
    first = panel.offset + line * panel.pitch + shift(line) + element * panel.element_bytes;
    to_second =
        panel.transposed ? second * panel.pitch + shift(line + second) - shift(line) : second * panel.element_bytes;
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
