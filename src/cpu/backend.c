#include "core/backend.h"

#include "core/error.h"
#include "cpu/choice.h"
#include "cpu/features.h"
#include "cpu/float_mode.h"
#include "cpu/memory.h"
#include "cpu/quantize.h"
#include "cpu/rows.h"
#include "cpu/sort.h"
#include "cpu/split.h"
#include "cpu/thread_count.h"
#include "cpu/transform.h"

static ffn_status resolve(ffn_context *context) {
  if (context->device_index != 0)
    return ffn_fail(FFN_INVALID_ARGUMENT, "context.device_index: expected 0 for the CPU, got %d",
                    context->device_index);
  context->max_tier = ffn_cpu_tier(context->max_tier);
  ffn_cpu_survey_if_due(!context->workspace);
  return FFN_OK;
}

static ffn_status describe(const ffn_context *context, ffn_device_info *info) {
  ffn_cpu_survey();
  info->cores = context->threads ? context->threads : ffn_cpu_default_threads();
  if (info->tier == FFN_TIER_AMX && !ffn_cpu_claim_amx()) info->tier = FFN_TIER_AVX512;
  ffn_cpu_name(info->name, sizeof info->name);
  return FFN_OK;
}

static ffn_status enter(const ffn_context *context, void **previous) {
  (void)context;
  *previous = (void *)ffn_enter_default_float_mode();
  return FFN_OK;
}

static void leave(void *previous) { ffn_restore_float_mode((uintptr_t)previous); }

const ffn_backend ffn_cpu_backend = {
    .resolve = resolve,
    .default_threads = ffn_cpu_default_threads,
    .fewest_default_threads = ffn_cpu_fewest_default_threads,
    .describe = describe,
    .kernel_name = ffn_cpu_kernel_name,
    .enter = enter,
    .leave = leave,
    .allocate = ffn_cpu_allocate,
    .release = ffn_cpu_release,
    .product_workspace = ffn_cpu_split_workspace,
    .product = ffn_cpu_split_product,
    .gating = ffn_cpu_gating,
    .decode = ffn_cpu_dequantize,
    .encode = ffn_cpu_quantize,
    .sort = ffn_cpu_sort,
    .mix = ffn_cpu_mix,
    .route_workspace = ffn_cpu_route_workspace,
    .route = ffn_cpu_route,
    .transform_workspace = ffn_cpu_transform_workspace,
    .transform = ffn_cpu_transform,
};
