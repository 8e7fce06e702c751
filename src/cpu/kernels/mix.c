// Adds up part of one token's expert rows, in order of slot, and then the shared expert's and the residual.
// Bound by memory.
#include "cpu/kernels.h"
#include "cpu/kernels/exponential.h"

enum { CHUNK = 512 };

FFN_INLINE void add_row(ffn_dtype dtype, vec weight, const void *row, int64_t count, vec *sums) {
  for (int64_t i = 0; i < count; i += LANES)
    sums[i / LANES] = vec_fma(weight, vec_gather(dtype, ffn_element(row, dtype, i), 1, count - i), sums[i / LANES]);
}

FFN_INLINE vec share_of_shared(const ffn_mixing *job, int64_t token) {
  return job->shared_logits ? vec_logistic(vec_splat(job->shared_logits[token] * -FFN_LOG2_E)) : vec_splat(1);
}

FFN_INLINE void mix_chunk(ffn_dtype dtype, const ffn_mixing *job, int64_t token, int64_t column, int64_t count) {
  vec sums[CHUNK / LANES];
  for (int64_t i = 0; i < count; i += LANES) sums[i / LANES] = vec_zero();
  for (int32_t choice = 0; choice < job->choices.top_k; choice++) {
    const int32_t slot = (int32_t)token * job->choices.top_k + choice;
    if (ffn_expert_of_slot(&job->choices, slot, job->experts) == job->experts) continue;
    const void *given = ffn_element(job->weights, job->weights_dtype, token * job->weights_stride + choice);
    const vec weight = WITH_DTYPE(vec_gather, job->weights_dtype, given, 0, LANES);
    add_row(dtype, weight, ffn_element(job->rows, dtype, slot * job->rows_stride + column), count, sums);
  }
  const ffn_addend *residual = &job->residual;
  if (job->shared)
    add_row(dtype, share_of_shared(job, token), ffn_element(job->shared, dtype, token * job->rows_stride + column),
            count, sums);
  if (residual->data)
    add_row(dtype, vec_splat(1), ffn_element(residual->data, dtype, token * residual->row_stride + column), count,
            sums);
  for (int64_t i = 0; i < count; i += LANES)
    vec_store_first(dtype, ffn_element(job->out, dtype, token * job->out_stride + column + i), sums[i / LANES],
                    count - i);
}

void SIMD(ffn_cpu_mix)(const void *mixing, int64_t token, int64_t column, int64_t count) {
  const ffn_mixing job = *(const ffn_mixing *)mixing;
  for (int64_t done = 0; done < count; done += CHUNK)
    WITH_DTYPE(mix_chunk, job.dtype, &job, token, column + done, ffn_min(CHUNK, count - done));
}
