#include <inttypes.h>

#include "api/weights.h"

typedef struct {
  ffn_call call;
  ffn_encoding encoding;
} encoding_call;

static void run(ffn_call *call, char *workspace) {  // NOLINT(readability-non-const-parameter): an ffn_call_runner
  (void)workspace;
  call->status = call->backend->encode(&call->context, &((const encoding_call *)call)->encoding);
}

static void check_request(ffn_call *call, const ffn_weight *out) {
#define IS_FORMAT(NAME, ...) out->dtype == FFN_##NAME ||
#define LIST_NAME(NAME, name, ...) " " #name
  if (!(FFN_ENCODED_FORMATS(IS_FORMAT) false))
    ffn_call_fail(call, FFN_UNSUPPORTED, "out: expected one of the formats" FFN_ENCODED_FORMATS(LIST_NAME) ", got %s",
                  ffn_dtype_name(out->dtype, NULL));
  if (out->zeros.dtype || out->order.dtype || out->permutation.dtype || out->first_row || out->row_step > 1)
    ffn_call_fail(call, FFN_UNSUPPORTED, "out: expected no zeros, order, permutation, first_row or row_step");
  if (out->scales.dtype == FFN_E8M0 && out->dtype != FFN_MXFP4)
    ffn_call_fail(call, FFN_UNSUPPORTED, "out.scales: expected dtype float32, float16 or bfloat16, got e8m0");
}

// The stride of a dimension with one element means nothing.
static bool has_gaps(const ffn_encoding *job, ffn_array array, int64_t rows, int64_t columns, int64_t unit) {
  return (columns > 1 && array.column_stride != unit) || (rows > 1 && array.row_stride != columns * unit) ||
         (job->experts > 1 && array.expert_stride != rows * columns * unit);
}

static void check_layout(ffn_call *call, const ffn_encoding *job) {
  const ffn_weight_view *out = &job->out;
  const ffn_pack pack = ffn_row_of(out->format).pack;
  const ffn_array data = {NULL, 0, 0, out->expert_stride, out->row_stride, out->column_stride};
  if (has_gaps(job, data, job->n, ffn_ceil_div(job->k, pack.columns), pack.bytes))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "out: expected data without gaps, as a checkpoint has it");
  if (!out->scales.dtype) return;
  if (has_gaps(job, out->scales, ffn_ceil_div(job->n, out->block_rows), out->groups, 1))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "out.scales: expected no gaps, as a checkpoint has them");
  if (out->groups > 1 && out->block_columns % pack.columns)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "out.block_columns: expected a multiple of %d, got %" PRId64,
                  pack.columns, out->block_columns);
}

static ffn_call *describe(encoding_call *whole, const ffn_context *context, const ffn_quantize_args *given) {
  ffn_call *call = &whole->call;
  ffn_quantize_args args;
  ffn_weight weight, out;
  ffn_call_open(call, context, NULL, run);
  // NOLINTNEXTLINE(bugprone-sizeof-expression): the last field is a pointer
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_quantize_args, out));
  ffn_check_reserved(call, "args", args.reserved);
  if (!call->backend->encode) ffn_call_fail(call, FFN_UNSUPPORTED, "context.device: only a CPU quantises weights");
  ffn_copy_weight(call, "weight", args.weight, &weight);
  ffn_check_range(call, "weight", " experts", weight.experts, 0, FFN_MAX_EXPERTS);
  if (call->status) return call;

  ffn_encoding *job = &whole->encoding;
  *job = (ffn_encoding){.experts = (int32_t)ffn_max(weight.experts, 1), .n = weight.rows, .k = weight.columns};
  job->weight = ffn_check_native_weight(call, "weight", &weight, job->experts, true);
  const int first_output = call->region_count;
  job->out = ffn_read_weight(call, "out", args.out, job->experts, &out);
  if (call->status) return call;
  check_request(call, &out);
  if (out.rows != job->n || out.columns != job->k)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "out: expected shape [%" PRId64 ", %" PRId64 "] to match weight, got [%" PRId64 ", %" PRId64 "]",
                  job->n, job->k, out.rows, out.columns);
  if (call->status || job->n == 0 || job->k == 0) return call;
  check_layout(call, job);
  for (int i = first_output; i < call->region_count; i++) call->has_output = call->regions[i].written = true;
  return call;
}

ffn_status ffn_quantize(const ffn_context *context, const ffn_quantize_args *args) {
  encoding_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_quantize_workspace(const ffn_context *context, const ffn_quantize_args *args, size_t *bytes) {
  encoding_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
