// Few tokens against transposed weights, whose columns are dense. Bound by reading the weights.
//
// x is packed as floats, [token][k]. DEPTH columns of the weights stream past together, and each is added to the sums
// of every token, scaled by that token's input. A run of products is summed in order of k, in the scratch, and the
// runs are added in order. With few sums each product would wait for the one before, so several runs then advance
// together, in registers.
#include "cpu/kernels.h"
#include "cpu/kernels/operand.h"

enum { DEPTH = REGISTERS / 4, VECTORS = 2, WIDTH = VECTORS * LANES, AHEAD = 2 * DEPTH, RUNS = 4 };
enum { FEW_TOKENS = LANES == 16 ? 4 : 1 };  // that each load the few rows anew, which is slow without masks

static void pack(const ffn_cpu_piece *p) {
  widen(p->x_dtype, p->x, p->tokens, p->end - p->begin, p->packed + p->begin, ffn_round_up(p->k, LANES));
}

// `depth` columns and up to WIDTH rows of the weights.
FFN_INLINE void add_tile(ffn_dtype dtype, const ffn_cpu_block *block, ffn_operand columns, int depth, int64_t column,
                         int64_t row, int64_t rows) {
  vec weights[DEPTH][VECTORS];
  UNROLL
  for (int d = 0; d < depth; d++) {
    const int64_t index = (column + d) * columns.column_stride + row;
    prefetch_to_l2(ffn_element(columns.data, dtype, index + AHEAD * columns.column_stride));
    UNROLL
    for (int v = 0; v < VECTORS; v++)
      weights[d][v] = vec_gather(dtype, ffn_element(columns.data, dtype, index + v * LANES), 1, rows - v * LANES);
  }
  const float *x = (const float *)block->packed_x + column;
  float *sums = (float *)block->scratch + row;
  for (int64_t t = 0; t < block->tokens; t++, x += ffn_round_up(block->k, LANES), sums += block->sums_stride) {
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
      vec sum = vec_load_floats(sums + v * LANES);
      UNROLL
      for (int d = 0; d < depth; d++) sum = vec_fma(weights[d][v], vec_splat(x[d]), sum);
      vec_store_floats(sums + v * LANES, sum);
    }
  }
}

FFN_INLINE void add_columns(ffn_dtype dtype, const ffn_cpu_block *block, ffn_operand columns, int depth,
                            int64_t column) {
  int64_t row = 0;
  for (; row + WIDTH <= block->rows; row += WIDTH) add_tile(dtype, block, columns, depth, column, row, WIDTH);
  if (row < block->rows) add_tile(dtype, block, columns, depth, column, row, block->rows - row);
}

FFN_INLINE void sum_run(ffn_dtype dtype, ffn_cpu_block block, int64_t column, int64_t end) {
  const ffn_operand columns = native_weights(dtype, &block, 0, 0);
  for (; column + DEPTH <= end; column += DEPTH) add_columns(dtype, &block, columns, DEPTH, column);
  for (; column < end; column++) add_columns(dtype, &block, columns, 1, column);
}

// Adds `count` runs of `length` columns to one token's totals for up to LANES rows.
FFN_INLINE vec add_runs(ffn_dtype dtype, int count, ffn_operand weights, int64_t rows, const float *x, int64_t column,
                        int64_t length, vec total) {
  vec sums[RUNS];
  UNROLL
  for (int r = 0; r < count; r++) sums[r] = vec_zero();
  for (const int64_t end = column + length; column < end; column++) {
    UNROLL
    for (int r = 0; r < count; r++) {
      const vec some = vec_gather(dtype, operand_at(dtype, weights, 0, column + r * length).data, 1, rows);
      sums[r] = vec_fma(some, vec_splat(x[column + r * length]), sums[r]);
    }
  }
  UNROLL
  for (int r = 0; r < count; r++) total += sums[r];
  return total;
}

FFN_INLINE void multiply_few_rows(ffn_dtype dtype, ffn_cpu_block block) {
  const int64_t k = block.k, run = ffn_products_in_a_run(k);
  const ffn_operand weights = native_weights(dtype, &block, 0, 0);
  for (int64_t token = 0; token < block.tokens; token++) {
    const float *x = (const float *)block.packed_x + token * ffn_round_up(k, LANES);
    vec total = vec_zero();
    int64_t column = 0;
    for (; column + RUNS * run <= k; column += RUNS * run)
      total = add_runs(dtype, RUNS, weights, block.rows, x, column, run, total);
    for (; column < k; column += run)
      total = add_runs(dtype, 1, weights, block.rows, x, column, ffn_min(run, k - column), total);
    vec_store_floats(block.sums + token * block.sums_stride, total);
  }
}

static void multiply(const ffn_cpu_block *block) {
  if (block->n <= LANES && block->rows <= LANES && block->tokens <= FEW_TOKENS) {
    WITH_DTYPE(multiply_few_rows, native_dtype(block), *block);
    return;
  }
  const int64_t floats = block->tokens * block->sums_stride, run = ffn_products_in_a_run(block->k);
  float *totals = block->sums, *sums = block->scratch;
  memset(totals, 0, (size_t)floats * sizeof(float));
  memset(sums, 0, (size_t)floats * sizeof(float));
  for (int64_t column = 0; column < block->k; column += run) {
    WITH_DTYPE(sum_run, native_dtype(block), *block, column, ffn_min(column + run, block->k));
    for (int64_t i = 0; i < floats; i += LANES) {
      vec_store_floats(totals + i, vec_load_floats(totals + i) + vec_load_floats(sums + i));
      vec_store_floats(sums + i, vec_zero());
    }
  }
}

const ffn_cpu_kernel SIMD(ffn_cpu_axpy) = {
    .row_multiple = 32, .token_multiple = 1, .takes_wide_blocks = true, .pack = pack, .multiply = multiply};
