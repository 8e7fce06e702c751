#include "api/call.h"

#include <inttypes.h>
#include <string.h>

#include "core/error.h"
#include "core/tiers.h"

enum {
  MAX_STRUCT_BYTES = 4096,
  SMALL_CALL_BYTES = 8192,  // of operands, in a call that has no work for a second thread
};

void ffn_call_fail(ffn_call *call, ffn_status status, const char *format, ...) {
  if (call->status) return;
  va_list values;
  va_start(values, format);
  call->status = ffn_vfail(status, format, values);
  va_end(values);
}

void ffn_call_add_region(ffn_call *call, const ffn_region *region) {
  if (call->region_count < FFN_MAX_REGIONS)
    call->regions[call->region_count++] = *region;
  else
    ffn_call_fail(call, FFN_UNSUPPORTED, "%s: a call can have only %d operands", region->name, FFN_MAX_REGIONS);
}

void ffn_call_read(ffn_call *call, const char *name, const void *given, void *copy, size_t size, size_t first_size) {
  memset(copy, 0, size);
  if (!given) ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected a pointer, got NULL", name);
  if (!given || call->status) return;

  const uint32_t given_size = *(const uint32_t *)given;
  if (given_size < first_size || given_size > MAX_STRUCT_BYTES) {
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s.size: expected the struct's size, %zu, got %u", name, size,
                  given_size);
    return;
  }
  for (size_t i = size; i < given_size; i++)
    if (((const char *)given)[i])
      ffn_call_fail(call, FFN_UNSUPPORTED, "%s: byte %zu is set, but ffnkit " FFN_VERSION " knows only the first %zu",
                    name, i, size);
  if (!call->status) memcpy(copy, given, given_size < size ? given_size : size);
}

static void check_context(ffn_call *call) {
  const ffn_context *context = &call->context;
  const bool gpu = context->device == FFN_DEVICE_GPU;
  if (!gpu && context->device != FFN_DEVICE_CPU)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "context.device: expected FFN_DEVICE_CPU or FFN_DEVICE_GPU, got %d",
                  context->device);
  if (context->flags & ~(uint32_t)(FFN_CONSTANT_WEIGHTS | FFN_BATCH_INVARIANT | FFN_QUANTIZE_X | FFN_UNALIGNED_WEIGHTS))
    ffn_call_fail(call, FFN_UNSUPPORTED, "context.flags: expected known flags, got %#x", context->flags);
  if (context->threads < 0 || context->threads > FFN_MAX_THREADS)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "context.threads: expected 0 to %d, got %d", FFN_MAX_THREADS,
                  context->threads);
  const ffn_tier_row *ceiling = context->max_tier ? ffn_find_tier(context->max_tier) : NULL;
  if (context->max_tier && (!ceiling || ceiling->device != context->device))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "context.max_tier: expected a %s tier, got %d", gpu ? "GPU" : "CPU",
                  context->max_tier);
  if (!context->workspace && context->workspace_bytes)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "context.workspace: expected a pointer to %zu bytes, got NULL",
                  context->workspace_bytes);
}

void ffn_call_open(ffn_call *call, const ffn_context *context, ffn_call_sizer *workspace, ffn_call_runner *run) {
  static const ffn_context defaults = {.size = sizeof defaults};
  call->status = FFN_OK;
  call->workspace = workspace;
  call->run = run;
  call->unset_factor = NULL;
  call->check_data = NULL;
  call->has_output = false;
  call->region_count = 0;
  ffn_call_read(call, "context", context ? context : &defaults, &call->context, sizeof call->context,
                FFN_SIZE_THROUGH(ffn_context, user_data));
  check_context(call);
  call->backend = call->context.device == FFN_DEVICE_GPU ? &ffn_gpu_backend : &ffn_cpu_backend;
  if (!call->status) call->status = call->backend->resolve(&call->context);
}

static size_t workspace_bytes(const ffn_call *call) {
  const int64_t bytes = call->has_output && call->workspace ? call->workspace(call) : 0;
  return bytes ? (size_t)bytes + FFN_WORKSPACE_ALIGNMENT : 0;
}

ffn_status ffn_call_workspace(ffn_call *call, size_t *bytes) {
  if (!bytes) ffn_call_fail(call, FFN_INVALID_ARGUMENT, "bytes: expected a pointer, got NULL");
  if (!bytes || call->status) return call->status;
  if (!call->context.threads && call->backend->default_threads)
    call->context.threads = call->backend->default_threads();
  *bytes = workspace_bytes(call);
  return FFN_OK;
}

static bool is_small(const ffn_call *call) {
  int64_t bytes = 0;
  for (int i = 0; i < call->region_count; i++) bytes += call->regions[i].cover.runs * call->regions[i].cover.run_bytes;
  return bytes < SMALL_CALL_BYTES;
}

static void choose_threads(ffn_call *call) {
  ffn_context *context = &call->context;
  const int fewest = call->backend->fewest_default_threads();
  context->threads = is_small(call) ? fewest : call->backend->default_threads();  // which takes a system call
  // They may have grown since the caller asked for the size of the workspace.
  while (context->workspace && context->threads > fewest && workspace_bytes(call) > context->workspace_bytes)
    context->threads--;
}

static void check_workspace(ffn_call *call, size_t needed) {
  void *given = call->context.workspace;
  if (!given || !needed) return;
  if (call->context.workspace_bytes < needed)
    ffn_call_fail(call, FFN_WORKSPACE_TOO_SMALL, "context.workspace_bytes: expected at least %zu, got %zu", needed,
                  call->context.workspace_bytes);
  const int64_t bytes = (int64_t)needed;
  ffn_call_add_region(call, &(ffn_region){.name = "context.workspace",
                                          .data = given,
                                          .element_bytes = 1,
                                          .alignment = 1,
                                          .written = true,
                                          .cover = {(uintptr_t)given, 1, bytes, bytes}});
}

static const char *part_of(const ffn_region *region) { return region->part ? region->part : ""; }

static void check_indices_in(ffn_call *call, const ffn_region *list) {
  for (int64_t expert = 0; expert < list->experts.count; expert++) {
    const int32_t *indices = (const int32_t *)(list->cover.start + (uintptr_t)(expert * list->experts.bytes));
    const int64_t count = list->outer.count * list->inner.count;
    uint32_t strays = 0;  // counted first, since a loop that cannot end early is vectorised
    for (int64_t i = 0; i < count; i++) strays |= (uint32_t)indices[i] >= list->index_limit;
    for (int64_t i = 0; strays && i < count; i++)
      if ((uint32_t)indices[i] >= list->index_limit)
        ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s%s: expected values from 0 to %u, got %d in column %" PRId64,
                      list->name, part_of(list), list->index_limit - 1, indices[i], i);
  }
}

static void check_memory(ffn_call *call) {
  const ffn_region *end = call->regions + call->region_count;
  for (const ffn_region *region = call->regions; region < end && !call->status; region++) {
    if (region->cover.runs == 0) continue;
    if (!region->data)
      ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s%s: expected data, got NULL", region->name, part_of(region));
    else if ((uintptr_t)region->data & (uintptr_t)(region->alignment - 1))
      ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s%s: expected data aligned to %d bytes, got %p", region->name,
                    part_of(region), region->alignment, region->data);
    else if (call->backend->check_address)
      call->status = call->backend->check_address(&call->context, region->name, region->data);
    else if (region->index_limit && call->context.device == FFN_DEVICE_CPU)
      check_indices_in(call, region);
    for (const ffn_region *other = call->regions; region->written && other < region; other++)
      if (ffn_regions_overlap(region, other))
        ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected memory of its own, but it overlaps %s%s", region->name,
                      other->name, part_of(other));
  }
}

ffn_status ffn_call_run(ffn_call *call) {
  if (call->status || !call->has_output) return call->status;
  if (call->unset_factor)
    return ffn_fail(FFN_INVALID_ARGUMENT, "%s: expected a factor, such as 1, got 0, which would give only zeros",
                    call->unset_factor);
  const ffn_backend *backend = call->backend;
  void *previous = NULL, *owned = NULL;
  call->status = backend->enter(&call->context, &previous);
  if (call->status) return call->status;

  if (!call->context.threads && backend->default_threads) choose_threads(call);
  const size_t needed = workspace_bytes(call);
  check_workspace(call, needed);
  check_memory(call);
  if (!call->status && call->check_data) call->check_data(call);
  if (!call->status && needed && !call->context.workspace)
    call->status = backend->allocate(&call->context, needed, &owned);
  char *workspace = owned ? owned : call->context.workspace;
  if (!call->status) call->run(call, needed ? workspace + -(uintptr_t)workspace % FFN_WORKSPACE_ALIGNMENT : NULL);

  if (owned) backend->release(&call->context, owned);
  backend->leave(previous);
  return call->status;
}
