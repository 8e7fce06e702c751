// Few tokens against short, dense rows. Bound by reading the weights, or in the cache by adding up lanes.
//
// x is packed as floats, [token][k]. LANES neighbouring rows meet one token after another, each in a vector of its own.
// Lanes add their products in order of k, and then the lanes of all those vectors are added together.
#include "cpu/kernels/operand.h"

enum { AHEAD_BYTES = 4096 };

static void pack(const ffn_cpu_piece *p) {
  widen(p->x_dtype, p->x, p->tokens, p->end - p->begin, p->packed + p->begin, ffn_round_up(p->k, LANES));
}

// Lane i of the result is the sum of the i-th run of `count` lanes in so many vectors, added in pairs of neighbours.
FFN_INLINE vec sum_runs(const vec *v, int64_t count) {
  vec tree[2 * LANES];  // the leaves, and then each level of their parents
  UNROLL
  for (int64_t i = 0; i < count; i++) tree[i] = v[i];
  UNROLL
  for (int64_t i = 0; i < count - 1; i++) {
    const vec left = tree[2 * i], right = tree[2 * i + 1];
    tree[count + i] = vec_unzip(left, right, false) + vec_unzip(left, right, true);
  }
  return tree[2 * count - 2];
}

// Up to LANES columns of each row. Lanes beyond the last row repeat it.
FFN_INLINE void add_products(ffn_dtype dtype, ffn_operand weights, int64_t rows, int64_t columns, int64_t ahead, vec x,
                             vec sums[LANES]) {
  const char *row = weights.data;
  UNROLL
  for (int r = 0; r < LANES; r++) {
    prefetch_to_l2(row + ahead);
    sums[r] = vec_fma(vec_gather(dtype, row, 1, columns), x, sums[r]);
    if (r + 1 < rows) row += weights.row_stride * ffn_dtype_bytes(dtype);
  }
}

FFN_INLINE void multiply_rows(ffn_dtype dtype, const ffn_cpu_block *block, ffn_operand weights, int64_t row,
                              int64_t rows, int64_t ahead) {
  for (int64_t token = 0; token < block->tokens; token++) {
    const float *x = (const float *)block->packed_x + token * ffn_round_up(block->k, LANES);
    vec sums[LANES];
    UNROLL
    for (int r = 0; r < LANES; r++) sums[r] = vec_zero();
    int64_t column = 0;
    for (; column + LANES <= block->k; column += LANES)
      add_products(dtype, operand_at(dtype, weights, row, column), rows, LANES, ahead, vec_load_floats(x + column),
                   sums);
    if (column < block->k)
      add_products(dtype, operand_at(dtype, weights, row, column), rows, block->k - column, ahead,
                   vec_load_floats(x + column), sums);
    vec_store_floats(block->sums + token * block->sums_stride + row, sum_runs(sums, LANES));
  }
}

// Rows that adjoin and divide a vector are loaded several at a time. Returns how many of them it took.
FFN_INLINE int64_t multiply_adjoining(ffn_dtype dtype, int64_t k, const ffn_cpu_block *block, const void *weights) {
  const int64_t rows = block->rows / LANES * LANES;
  for (int64_t token = 0; token < block->tokens; token++) {
    vec x = vec_zero();
    UNROLL
    for (int lane = 0; lane < LANES; lane++) x[lane] = ((const float *)block->packed_x)[token * LANES + lane % k];
    for (int64_t row = 0; row < rows; row += LANES) {
      vec products[LANES];
      UNROLL
      for (int64_t i = 0; i < k; i++)
        products[i] = vec_fma(vec_load(dtype, ffn_element(weights, dtype, row * k + i * LANES)), x, vec_zero());
      vec_store_floats(block->sums + token * block->sums_stride + row, sum_runs(products, k) + vec_zero());
    }
  }
  return rows;
}

FFN_INLINE void multiply_as(ffn_dtype dtype, ffn_cpu_block block) {
  const ffn_operand weights = native_weights(dtype, &block, 0, 0);
  const int64_t bytes = ffn_dtype_bytes(dtype), rows_ahead = ffn_max(AHEAD_BYTES / (block.k * bytes), LANES);
  const int64_t ahead = rows_ahead * weights.row_stride * bytes;
  int64_t row = 0;
  UNROLL
  for (int64_t k = 1; k < LANES; k *= 2)
    if (block.k == k && weights.row_stride == k) row = multiply_adjoining(dtype, k, &block, weights.data);
  for (; row + LANES <= block.rows; row += LANES) multiply_rows(dtype, &block, weights, row, LANES, ahead);
  if (row < block.rows) multiply_rows(dtype, &block, weights, row, block.rows - row, 0);
}

static void multiply(const ffn_cpu_block *block) { WITH_DTYPE(multiply_as, native_dtype(block), *block); }

const ffn_cpu_kernel SIMD(ffn_cpu_short_dot) = {
    .row_multiple = 32, .token_multiple = 1, .takes_wide_blocks = true, .pack = pack, .multiply = multiply};
