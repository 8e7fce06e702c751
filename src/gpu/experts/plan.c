#include "gpu/experts/plan.h"
#include "gpu/experts/parameters.h"
#include "gpu/runtime/launch.h"

enum { MAX_SORT_BLOCKS = 32, MAX_ROUTE_BLOCKS = 1 << 20 };

ffn_status ffn_run_sort(const ffn_context *context, const char *name, const ffn_sorting *job) {
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_sort_kernel(),
                                 .blocks = ffn_min(ffn_ceil_div(job->slots, FFN_SORT_THREADS), MAX_SORT_BLOCKS),
                                 .threads = FFN_SORT_THREADS,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}

ffn_status ffn_run_mix(const ffn_context *context, const char *name, const ffn_mixing *job) {
  const int64_t runs = job->m * ffn_ceil_div(job->n * ffn_dtype_bytes(job->dtype), 16);
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_mix_kernel(job->dtype),
                                 .blocks = ffn_ceil_div(runs, FFN_MIX_THREADS),
                                 .threads = FFN_MIX_THREADS,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}

ffn_status ffn_run_route(const ffn_context *context, const char *name, const ffn_routing *job) {
  const int threads = job->experts <= 512 && job->top_k <= 32 ? FFN_FEW_ROUTE_THREADS : FFN_MANY_ROUTE_THREADS;
  const int floats = 2 * job->experts + ffn_route_spare_floats(job);
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_route_kernel(threads),
                                 .blocks = ffn_min(job->m, MAX_ROUTE_BLOCKS),
                                 .threads = threads,
                                 .shared_bytes = floats * (int)sizeof(float) + job->experts * (int)sizeof(uint16_t),
                                 .static_shared_bytes = FFN_ROUTE_STATIC_BYTES,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}

bool ffn_routes_by_warps(const ffn_context *context, const ffn_routing *job) {
  const bool fits = job->experts <= FFN_MOST_EXPERTS_IN_A_WARP && job->top_k <= 32 && job->m <= INT32_MAX;
  return context->max_tier >= FFN_TIER_SM80 && fits && job->top_groups >= job->groups;
}

#if FFN_NVIDIA
ffn_status ffn_run_route_by_warps(const ffn_context *context, const char *name, const ffn_routing *job) {
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_route_by_warps_kernel(job->experts),
                                 .blocks = ffn_ceil_div(job->m, FFN_ROUTING_WARPS),
                                 .threads = 32 * FFN_ROUTING_WARPS,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}
#endif
