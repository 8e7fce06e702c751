#include "gpu/hadamard/plan.h"
#include "gpu/hadamard/powers.h"
#include "gpu/runtime/launch.h"

enum { MOST_SHARED_PERCENT = 85 };  // more would leave the L1 cache too small for the loads under way

bool ffn_hadamard_is_a_power(const ffn_context *context, const ffn_transform *job) {
  if (context->max_tier < FFN_TIER_SM80 || job->dtype == FFN_FLOAT32 || ffn_has_matrix(job)) return false;
  return job->bits >= FFN_FEWEST_POWER_BITS && job->bits <= FFN_MOST_POWER_BITS && ffn_hadamard_is_aligned(job);
}

static ffn_transform in_fewest_rows(ffn_transform job) {
  const int64_t columns = job.runs_per_row << job.bits;
  if (job.x_stride != columns || job.out_stride != columns) return job;
  job.runs_per_row *= job.m;
  job.m = 1;
  return job;
}

ffn_status ffn_run_hadamard_of_a_power(const ffn_context *context, const char *name, const ffn_transform *given) {
  const ffn_transform job = in_fewest_rows(*given);
  int row_bits = 0;
  while (INT64_C(1) << row_bits < job.runs_per_row) row_bits++;
  const int64_t runs = ((job.m - 1) << row_bits) + job.runs_per_row;
  const int bits = job.bits, spans = ffn_power_tile(bits) / FFN_POWER_SPAN;
  const bool crosses = bits > FFN_POWER_SPAN_BITS;
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_hadamard_power_kernel(job.dtype, bits),
                                 .blocks = ffn_ceil_div(runs, ffn_power_tile(bits) >> bits),
                                 .threads = ffn_power_threads(bits),
                                 .shared_bytes = crosses ? spans * FFN_POWER_PITCH * (int)sizeof(float) : 0,
                                 .most_shared_percent = MOST_SHARED_PERCENT,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){&job, &row_bits});
}
