#include "core/backend.h"

#include <stdio.h>

#include "core/error.h"
#include "gpu/choice.h"
#include "gpu/device/group_table.h"
#include "gpu/device/held_plan.h"
#include "gpu/fp8/plan.h"
#include "gpu/hadamard/plan.h"
#include "gpu/runtime/device.h"

static ffn_status resolve(ffn_context *context) {
  const ffn_status status = ffn_gpu_find(context->device_index);
  if (status) return status;
  const ffn_tier best = ffn_gpu_facts_of(context)->tier;
  if (context->max_tier == FFN_TIER_BEST || context->max_tier > best) context->max_tier = best;
  return FFN_OK;
}

static ffn_status describe(const ffn_context *context, ffn_device_info *info) {
  info->cores = ffn_gpu_facts_of(context)->multiprocessors;
  snprintf(info->name, sizeof info->name, "%s", ffn_gpu_facts_of(context)->name);
  return FFN_OK;
}

// A kernel that touched host memory would end the whole GPU context, long after the call that caused it.
static ffn_status check_address(const ffn_context *context, const char *name, const void *address) {
  ffn_gpu_place place = FFN_REACHABLE;
  const ffn_status status = ffn_gpu_locate(address, &place);
  if (status || place == FFN_REACHABLE || ffn_gpu_facts_of(context)->reads_host_memory) return status;
  if (ffn_gpu_is_capturing(context)) return FFN_OK;  // memory that a graph will allocate is unknown until it runs
  return ffn_fail(FFN_INVALID_ARGUMENT, "%s: expected memory that GPU %d can reach, got %s", name,
                  context->device_index, place == FFN_ON_HOST ? "a host address" : "another GPU's");
}

// Without a pool, freeing has to wait for the GPU.
static ffn_status allocate(const ffn_context *context, size_t bytes, void **memory) {
  if (ffn_gpu_facts_of(context)->has_memory_pools || !ffn_gpu_is_capturing(context))
    return ffn_gpu_allocate(context, bytes, memory);
  return ffn_fail(FFN_UNSUPPORTED, "context.workspace: expected one during capture, since GPU %d has no memory pools",
                  context->device_index);
}

const ffn_backend ffn_gpu_backend = {
    .resolve = resolve,
    .describe = describe,
    .kernel_name = ffn_gpu_kernel_name,
    .enter = ffn_gpu_enter,
    .leave = ffn_gpu_leave,
    .check_address = check_address,
    .allocate = allocate,
    .release = ffn_gpu_release,
    .normalize = ffn_gpu_normalize,
    .applies_norm = ffn_gpu_applies_norm,
    .norm_mailbox_bytes = FFN_MAILBOX_BYTES,
    .needs_tidy_x = ffn_gpu_needs_tidy_x,
    .takes_any_x = ffn_gpu_takes_any_x,
    .tidy = ffn_gpu_tidy,
#if FFN_HOPPER
    .may_narrow_x = ffn_fp8_may_accept,
    .narrows_x = ffn_fp8_accepts,
    .narrow = ffn_gpu_narrow,
#endif
#if FFN_NVIDIA
    .product_workspace = ffn_gpu_product_workspace,
#endif
    .product = ffn_gpu_product,
    .gating = ffn_gpu_gating,
    .decode = ffn_gpu_decode,
    .unsorted_slots = FFN_TABLE_ENTRIES,
    .sort = ffn_gpu_sort,
    .mix = ffn_gpu_mix,
    .route = ffn_gpu_route,
    .transform_workspace = ffn_hadamard_workspace_bytes,
    .transform = ffn_gpu_transform,
};
