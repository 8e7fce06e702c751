// Writes out a weight, a piece at a time through the first-level cache.
#include "cpu/kernels/operand.h"

enum { HEIGHT = 4, DEPTH = 2 * FFN_CPU_UNIT };

FFN_INLINE void store_row(ffn_dtype dtype, const ffn_decoding *job, ffn_place at, const float *values, int64_t count) {
  char *out = ffn_element(job->out, dtype, (at.expert * job->n + at.row) * job->out_stride);
  if (job->weight.permutation.data)
    for (int64_t i = 0; i < count; i++) {
      const int64_t column = ffn_input_of(&job->weight, at.expert, at.column + i, job->k);
      vec_store_first(dtype, ffn_element(out, dtype, column), vec_splat(values[i]), 1);
    }
  else
    for (int64_t i = 0; i < count; i += LANES)
      vec_store_first(dtype, ffn_element(out, dtype, at.column + i), vec_load_floats(values + i), count - i);
}

void SIMD(ffn_cpu_dequantize)(const ffn_decoding *job, int32_t expert, int64_t first_row, int64_t rows) {
  _Alignas(CACHE_LINE) char units[(DEPTH / FFN_CPU_UNIT + 1) * FFN_CPU_UNIT_BYTES];
  const ffn_cpu_block block = {.n = job->n, .weight = &job->weight, .expert = expert, .units = units};
  float values[HEIGHT][DEPTH];
  for (int64_t row = first_row; row < first_row + rows; row += HEIGHT)
    for (int64_t column = 0; column < job->k; column += DEPTH) {
      const int64_t height = ffn_min(HEIGHT, first_row + rows - row), depth = ffn_min(DEPTH, job->k - column);
      decode(&block, (ffn_cpu_area){row, column, height, depth}, values[0], DEPTH);
      for (int64_t i = 0; i < height; i++)
        WITH_DTYPE(store_row, job->out_dtype, job, (ffn_place){expert, row + i, column}, values[i], depth);
    }
}
