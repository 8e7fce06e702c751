// A norm whose result has the type of x, in aligned rows.
#include "gpu/portable/normalize.cuh"

struct plain_copy {
  DEVICE int64_t width(const ffn_normalizing &job) { return job.columns; }

  template <ffn_dtype DTYPE>
  DEVICE void store(const ffn_normalizing &job, int64_t token, int64_t column, const eight &values) {
    const int64_t index = token * job.to_stride + column, left = job.columns - column;
    if constexpr (DTYPE != 0) {
      if (left > 0) store_run<DTYPE, 8>(job.to, index, values);
    } else {
      UNROLL
      for (int i = 0; i < 8; i += 4)
        store_four(job.dtype, ffn_element(job.to, job.dtype, index + i),
                   {{values[i], values[i + 1], values[i + 2], values[i + 3]}}, left - i);
    }
  }
};

const void *ffn_normalize_kernel(ffn_dtype chunk_dtype) { return normalize_instance<plain_copy>(chunk_dtype); }
