#include "api/route.h"

#include <inttypes.h>

typedef struct {
  ffn_call call;
  ffn_routing routing;
} route_call;

static int64_t workspace(const ffn_call *call) {
  const ffn_backend *backend = call->backend;
  return backend->route_workspace ? backend->route_workspace(&call->context, &((const route_call *)call)->routing) : 0;
}

static void run(ffn_call *call, char *memory) {
  call->status = call->backend->route(&call->context, &((route_call *)call)->routing, memory);
}

static void check_options(ffn_call *call, const ffn_route_args *args, int64_t experts, int64_t top_k) {
  if (args->scoring != FFN_SOFTMAX && args->scoring != FFN_SIGMOID)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "scoring: expected FFN_SOFTMAX or FFN_SIGMOID, got %d", args->scoring);
  if (args->group_scoring != FFN_GROUP_TOP2 && args->group_scoring != FFN_GROUP_MAX)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "group_scoring: expected FFN_GROUP_TOP2 or FFN_GROUP_MAX, got %d",
                  args->group_scoring);
  ffn_check_flag(call, "renormalize", args->renormalize);
  if (args->groups < 1 || experts % args->groups)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "groups: expected a divisor of the %" PRId64 " experts, got %d", experts,
                  args->groups);
  ffn_check_range(call, "top_groups", "", args->top_groups, 1, args->groups);
  if (!call->status)
    ffn_check_range(call, "top_k", ", the experts to choose from", top_k, 0, experts / args->groups * args->top_groups);
}

ffn_routing ffn_read_routing(ffn_call *call, ffn_route_args args, const char *bias_name, int64_t experts,
                             int64_t top_k) {
  if (args.groups == 0) args.groups = 1;
  if (args.top_groups == 0) args.top_groups = 1;
  check_options(call, &args, experts, top_k);
  const ffn_addend bias =
      args.bias ? ffn_read_bias(call, bias_name, args.bias, 0, experts, FFN_ANY_DTYPE) : (ffn_addend){0};
  return (ffn_routing){.experts = (int32_t)experts,
                       .top_k = (int32_t)top_k,
                       .groups = args.groups,
                       .top_groups = args.top_groups,
                       .sigmoid = args.scoring == FFN_SIGMOID,
                       .renormalize = args.renormalize,
                       .groups_by_best = args.group_scoring == FFN_GROUP_MAX,
                       .scale = args.scale,
                       .bias = bias.data,
                       .bias_dtype = bias.dtype,
                       .bias_stride = bias.column_stride};
}

static ffn_call *describe(route_call *whole, const ffn_context *context, const ffn_route_args *given) {
  ffn_call *call = &whole->call;
  ffn_route_args args;
  ffn_call_open(call, context, workspace, run);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_route_args, ids));
  const ffn_operand logits = ffn_check_matrix(call, "logits", &args.logits, true);
  ffn_check_reserved(call, "args", args.reserved);
  ffn_check_scale(call, args.scale);
  ffn_check_range(call, "logits", " experts", args.logits.columns, 1, FFN_MAX_EXPERTS);

  ffn_routing *job = &whole->routing;
  *job = ffn_read_routing(call, args, "bias", args.logits.columns, args.ids.columns);
  job->m = args.logits.rows;
  job->logits = logits.data;
  job->dtype = args.logits.dtype;
  job->logits_stride = logits.row_stride;
  job->weights = args.weights.data;
  job->ids = args.ids.data;
  job->ids_dtype = args.ids.dtype;
  if (args.weights.dtype != FFN_FLOAT32)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "weights: expected dtype float32, got the value %d", args.weights.dtype);
  job->weights_stride = ffn_check_output(call, "weights", &args.weights, job->m, job->top_k, FFN_FLOAT32);
  job->ids_stride = ffn_check_index_output(call, "ids", &args.ids, job->m, job->top_k);
  return call;
}

ffn_status ffn_route(const ffn_context *context, const ffn_route_args *args) {
  route_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_route_workspace(const ffn_context *context, const ffn_route_args *args, size_t *bytes) {
  route_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
