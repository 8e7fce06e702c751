// What the CPU back end asks of an instruction set. Kernels keep no state and compute any block that they are given.
#pragma once

#include "core/backend.h"

// A block's part of an output for which the epilogue would only add the bias and round.
typedef struct {
  void *data;
  ffn_dtype dtype;
  int64_t stride;
  ffn_addend bias;
} ffn_cpu_output;

// The order in which a kernel adds up one sum may depend on k, but never on the block's position or its number of
// rows. That is why results do not depend on the thread count.
typedef struct {
  int64_t tokens, rows, k;
  int64_t n;             // the rows of the whole weight
  const void *packed_x;  // NULL if x is taken where it lies
  ffn_operand x;
  ffn_dtype x_dtype;
  const ffn_weight_view *weight;
  int32_t expert;
  int64_t first_row;
  float *sums;  // the result, [tokens, rows], with room for both to be padded
  int64_t sums_stride;
  const ffn_cpu_output *output;  // if there is one, it takes the result, and `sums` is only more scratch
  void *scratch;
  void *units;           // more of it, to unpack quantised weights into
  bool batch_invariant;  // the order may not depend on the number of tokens either
  bool streams_to_l1;    // see ffn_cpu_streams_to_l1
} ffn_cpu_block;

// Columns [begin, end) of an x of [tokens, k], to be arranged as the kernel's multiply wants them.
typedef struct {
  ffn_dtype x_dtype;
  const ffn_weight_view *weight;  // that it will meet
  ffn_operand x;                  // from column `begin` on
  int64_t tokens, k, begin, end;
  float *packed;  // all of x
  bool batch_invariant;
} ffn_cpu_piece;

enum {
  FFN_CPU_PADDING = 32,         // packed tokens, packed k and rows of sums are padded to at most a multiple of this
  FFN_CPU_MAX_TOKENS = 256,     // in one block
  FFN_CPU_MAX_ROWS = 192,       // in one block
  FFN_CPU_FEW_TOKENS = 24,      // the most that the dot kernel takes
  FFN_CPU_FEW_EXPERTS = 64,     // the most that route_few takes
  FFN_CPU_SHORT_K = 96,         // up to which writing the sums costs more than rearranging the weights
  FFN_CPU_MODEST_K = 512,       // up to which fetching x from the core that packed it costs much of multiplying it
  FFN_CPU_SHORT_ROW = 48,       // of an output, up to which an activation takes several as one
  FFN_CPU_PACKING_STEP = 256,   // packing may be split along k at multiples of this
  FFN_CPU_MOST_COPIED = 512,    // columns of x that the prologue takes at a time: a step of pairs, or four units
  FFN_CPU_UNIT = 128,           // columns of a quantised weight that are unpacked together
  FFN_CPU_UNIT_BYTES = 3584,    // that a band of them is unpacked into
  FFN_CPU_MOST_UNITS = 8,       // at a time; there is room for one more
  FFN_CPU_PACKED_UNIT = 160,    // floats that a token's x for them may be packed into
  FFN_CPU_LONE_ROOM = 4,        // tokens whose room a lone one may take instead
  FFN_CPU_SCRATCH_ROW = 480,    // a block's scratch is FFN_CPU_MAX_ROWS rows of this many floats, plus one per token
  FFN_CPU_HADAMARD_STEP = 128,  // floats that the transform widens at a time, at most
};

typedef struct {
  int row_multiple;        // blocks with a multiple of this many rows waste nothing
  int token_multiple;      // packed x has room for a multiple of this many
  int lone_room;           // if it has a way of its own for one token: the tokens whose room that takes
  bool takes_wide_blocks;  // of more than FFN_CPU_MAX_ROWS
  bool takes_unpacked_x;   // as well as a packed one
  bool takes_lone_words;   // or only one token, if that and the weights are float32 or in pairs
  bool writes_output;      // if it is given one. Up to FFN_CPU_SHORT_K, such a block may have any width.
  void (*pack)(const ffn_cpu_piece *piece);
  void (*multiply)(const ffn_cpu_block *block);
} ffn_cpu_kernel;

// What the norm takes from a whole row, as the bits of two floats. Zero until some thread has found it.
typedef _Atomic uint64_t ffn_cpu_moments;

// Some columns of the x of some of a product's rows: gathered, normalised, permuted and rounded, for a kernel to pack.
typedef struct {
  const ffn_product *product;
  ffn_operand x;  // its rows are dense if they are gathered, normalised or permuted
  int64_t first, tokens;
  int64_t begin, columns;      // as the weight stores them; at most FFN_CPU_MOST_COPIED
  const int32_t *permutation;  // optional, from `begin` on
  ffn_cpu_moments *moments;    // for each row of x
  ffn_dtype dtype;
  void *to;        // [tokens, columns]
  float *scratch;  // three times FFN_CPU_MOST_COPIED
} ffn_cpu_copy;

typedef void ffn_cpu_prologue(const ffn_cpu_copy *copy);

// A block of finished sums, for the epilogue.
typedef struct {
  int32_t expert;
  int64_t first_token, tokens, first_column, columns;
  const float *sums[2];  // one for each weight; a vector beyond any row may be read
  // Between tokens, and between columns. The first is 1 if they are transposed; otherwise the second is 1, or 2 if gate
  // and up alternate, and then two vectors beyond a row may be read.
  int64_t sums_stride, sums_step;
  float *scratch;  // that of the block which was multiplied
} ffn_cpu_sums;

typedef void ffn_cpu_epilogue(const ffn_product *product, const ffn_cpu_sums *block);

// An output that no cache would hold is not worth reading in before it is overwritten.
FFN_INLINE bool ffn_cpu_streams(int64_t elements, ffn_dtype dtype) {
  return elements * ffn_dtype_bytes(dtype) >= 32 << 20;
}

// Computes `count` columns of one token of an ffn_gating or ffn_mixing. For the first, they may instead be
// several whole rows, if those are short, not interleaved, and adjoin in the output.
typedef void ffn_cpu_row_kernel(const void *job, int64_t token, int64_t column, int64_t count);

// For choosing one token's experts. Each array has room for them all, and padding; for route_few, a vector for each.
typedef struct {
  float *scores, *biased;
  int32_t *keys, *group_keys, *listed;
} ffn_cpu_route_scratch;

// Routes tokens [begin, end).
typedef void ffn_cpu_route_kernel(const ffn_routing *job, int64_t begin, int64_t end, ffn_cpu_route_scratch scratch);

// M[a][b] is table[row[a] + column[b]].
typedef struct {
  const float *table;
  int32_t row[FFN_MAX_ORDER], column[FFN_MAX_ORDER];
  // Of a built-in M, for columns 4f to 4f + 3 of a row: a bit for each that is negative. [a / 4][f][a % 4]
  const uint16_t *picks;
} ffn_cpu_factors;

// Whole runs that lie one after another.
typedef struct {
  const void *x, *next_x;  // the second is only prefetched
  void *out;
  int64_t count;
  bool streams, is_last;  // see ffn_cpu_streams; the last of a thread's segments waits for its stores
  float *scratch;         // for whole steps over `count`, one more, and 5 · FFN_CPU_PADDING for each row of M
} ffn_cpu_segment;

typedef void ffn_cpu_hadamard_kernel(const ffn_transform *job, const ffn_cpu_factors *factors,
                                     const ffn_cpu_segment *segment);

// Copies a matrix of any type and strides into rows of floats, and pads each with zeros to a whole vector.
typedef void ffn_cpu_widener(ffn_dtype dtype, ffn_operand from, int64_t rows, int64_t columns, float *to,
                             int64_t to_stride);

// Part of a block's weights, counted from its first row.
typedef struct {
  int64_t row, column, rows, columns;
} ffn_cpu_area;

// The same for quantised weights. The area starts at a multiple of 256 columns, and has at most FFN_CPU_MOST_UNITS. Its
// rows may be padded to a whole unit, and with finite values other than zero.
typedef void ffn_cpu_decoder(const ffn_cpu_block *block, ffn_cpu_area area, float *to, int64_t to_stride);

typedef void ffn_cpu_dequantizer(const ffn_decoding *job, int32_t expert, int64_t first_row, int64_t rows);

#define FFN_CPU_DECLARE_KERNELS(isa)                                                      \
  extern const ffn_cpu_kernel ffn_cpu_dot_##isa, ffn_cpu_axpy_##isa, ffn_cpu_outer_##isa; \
  extern const ffn_cpu_kernel ffn_cpu_panel_##isa, ffn_cpu_floats_##isa;                  \
  ffn_cpu_row_kernel ffn_cpu_act_and_mul_##isa, ffn_cpu_mix_##isa;                        \
  ffn_cpu_route_kernel ffn_cpu_route_##isa, ffn_cpu_route_few_##isa;                      \
  ffn_cpu_hadamard_kernel ffn_cpu_hadamard_##isa;                                         \
  ffn_cpu_decoder ffn_cpu_decode_##isa;                                                   \
  ffn_cpu_dequantizer ffn_cpu_dequantize_##isa;                                           \
  ffn_cpu_widener ffn_cpu_widen_##isa;                                                    \
  ffn_cpu_prologue ffn_cpu_prologue_##isa;                                                \
  ffn_cpu_epilogue ffn_cpu_epilogue_##isa

FFN_CPU_DECLARE_KERNELS(scalar);
FFN_CPU_DECLARE_KERNELS(neon);
FFN_CPU_DECLARE_KERNELS(avx2);
FFN_CPU_DECLARE_KERNELS(avx512);
extern const ffn_cpu_kernel ffn_cpu_dot_avx512_bf16, ffn_cpu_outer_avx512_bf16, ffn_cpu_panel_avx512_bf16;
extern const ffn_cpu_kernel ffn_cpu_short_dot_avx2, ffn_cpu_short_dot_avx512;
extern const ffn_cpu_kernel ffn_cpu_rows_amx, ffn_cpu_columns_amx;
extern const ffn_cpu_kernel ffn_cpu_floats_avx512_vnni, ffn_cpu_floats_neon_dot, ffn_cpu_integers_avx2,
    ffn_cpu_integers_avx512, ffn_cpu_integers_avx512_vnni, ffn_cpu_integers_neon_dot, ffn_cpu_decoded_amx;
ffn_cpu_widener ffn_cpu_widen_avx512_bf16;
ffn_cpu_prologue ffn_cpu_prologue_avx512_bf16;
ffn_cpu_epilogue ffn_cpu_epilogue_avx512_bf16;
ffn_cpu_decoder ffn_cpu_decode_avx512_bf16;  // never called, since pairs are native
