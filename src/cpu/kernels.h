// What the CPU back end asks of an instruction set. Kernels keep no state and compute any block that they are given.
#pragma once

#include "core/gating.h"
#include "core/product.h"

// The order in which a kernel adds up one sum may depend on k, but never on the block's position or its number of
// rows. That is why results do not depend on the thread count.
typedef struct {
  ffn_dtype dtype;
  int64_t tokens, rows, k;
  const void *packed_x;
  ffn_operand weight;  // [rows, k]
  float *sums;         // the result, [tokens, rows]; a row may be overwritten up to its stride
  int64_t sums_stride;
  void *scratch;
} ffn_cpu_block;

enum {
  FFN_CPU_PADDING = 32,        // packed tokens, packed k and rows of sums are padded to at most a multiple of this
  FFN_CPU_MAX_TOKENS = 256,    // in one block
  FFN_CPU_MAX_ROWS = 192,      // in one block, but for the axpy kernel
  FFN_CPU_FEW_TOKENS = 24,     // the most that the dot and axpy kernels take
  FFN_CPU_PACKING_STEP = 256,  // packing may be split along k at multiples of this
  FFN_CPU_SCRATCH_ROW = 288,   // a block's scratch is FFN_CPU_MAX_ROWS rows of this many floats, plus one per token
};

typedef struct {
  int row_multiple;  // blocks with a multiple of this many rows waste nothing
  // Arranges columns [begin, end) of x, which is [tokens, k], as multiply wants them.
  void (*pack)(ffn_dtype dtype, ffn_operand x, int64_t tokens, int64_t k, int64_t begin, int64_t end, void *packed);
  void (*multiply)(const ffn_cpu_block *block);
} ffn_cpu_kernel;

// A block of finished sums, for the epilogue.
typedef struct {
  int64_t first_token, tokens, first_column, columns;
  const float *sums[2];            // one for each weight
  int64_t sums_stride, sums_step;  // between tokens, and between columns
} ffn_cpu_sums;

typedef void ffn_cpu_epilogue(const ffn_product *product, const ffn_cpu_sums *block);

// Computes `count` columns of one token.
typedef void ffn_cpu_gating_kernel(const ffn_gating *job, int64_t token, int64_t column, int64_t count);

#define FFN_CPU_DECLARE_KERNELS(isa)                                                      \
  extern const ffn_cpu_kernel ffn_cpu_dot_##isa, ffn_cpu_axpy_##isa, ffn_cpu_panel_##isa; \
  ffn_cpu_gating_kernel ffn_cpu_act_and_mul_##isa;                                        \
  ffn_cpu_epilogue ffn_cpu_epilogue_##isa

FFN_CPU_DECLARE_KERNELS(scalar);
FFN_CPU_DECLARE_KERNELS(neon);
FFN_CPU_DECLARE_KERNELS(avx2);
FFN_CPU_DECLARE_KERNELS(avx512);
extern const ffn_cpu_kernel ffn_cpu_dot_avx512_bf16, ffn_cpu_panel_avx512_bf16, ffn_cpu_tile_amx;
