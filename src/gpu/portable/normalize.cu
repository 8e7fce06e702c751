// A norm whose result has the type of x, in aligned rows.
#include "gpu/portable/normalize.cuh"

struct plain_copy {
  DEVICE int64_t width(const ffn_normalizing &job) { return job.columns; }

  DEVICE void store(const ffn_normalizing &job, int64_t token, int64_t column, four values) {
    store_four(job.dtype, ffn_element(job.to, job.dtype, token * job.to_stride + column), values, job.columns - column);
  }
};

const void *ffn_normalize_kernel(void) { return (const void *)normalize<plain_copy>; }
