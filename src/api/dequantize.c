#include "api/weights.h"

typedef struct {
  ffn_call call;
  ffn_decoding decoding;
} decoding_call;

static void run(ffn_call *call, char *workspace) {  // NOLINT(readability-non-const-parameter): an ffn_call_runner
  (void)workspace;
  call->status = call->backend->decode(&call->context, &((const decoding_call *)call)->decoding);
}

static ffn_call *describe(decoding_call *whole, const ffn_context *context, const ffn_dequantize_args *given) {
  ffn_call *call = &whole->call;
  ffn_dequantize_args args;
  ffn_weight weight;
  ffn_call_open(call, context, NULL, run);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_dequantize_args, out));
  ffn_check_reserved(call, "args", args.reserved);
  ffn_copy_weight(call, "weight", args.weight, &weight);
  ffn_check_range(call, "weight", " experts", weight.experts, 0, FFN_MAX_EXPERTS);
  if (call->status) return call;

  ffn_decoding *job = &whole->decoding;
  job->experts = (int32_t)ffn_max(weight.experts, 1);
  job->weight = ffn_read_weight(call, "weight", args.weight, job->experts, &weight);
  if (call->status) return call;
  job->n = weight.rows;
  job->k = weight.columns;
  job->out_dtype = args.out.dtype;
  job->out = args.out.data;
  ffn_check_range(call, "weight", " rows", job->n, 0, FFN_MAX_BYTES / job->experts);
  if (!call->status)
    job->out_stride = ffn_check_output(call, "out", &args.out, job->experts * job->n, job->k, FFN_ANY_DTYPE);
  return call;
}

ffn_status ffn_dequantize(const ffn_context *context, const ffn_dequantize_args *args) {
  decoding_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_dequantize_workspace(const ffn_context *context, const ffn_dequantize_args *args, size_t *bytes) {
  decoding_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
