#include <inttypes.h>

#include "api/hadamard_matrices.h"
#include "api/operands.h"

typedef struct {
  ffn_call call;
  ffn_transform transform;
  ffn_hadamard_family family;
  bool transpose;
  ffn_signs signs;  // filled in only for a run
} hadamard_call;

static int64_t workspace(const ffn_call *call) {
  return call->backend->transform_workspace(&call->context, &((const hadamard_call *)call)->transform);
}

static void run(ffn_call *call, char *memory) {
  hadamard_call *whole = (hadamard_call *)call;
  const ffn_transform *job = &whole->transform;
  if (job->signs) ffn_make_hadamard_matrix(whole->family, job->order, whole->transpose, &whole->signs);
  call->status = call->backend->transform(&call->context, job, memory);
}

// `forced` is 0, or the order that the caller fixed. Returns 0 if the length cannot be transformed.
static int32_t order_for(ffn_hadamard_family family, int64_t forced, int64_t length) {
  if (length > FFN_MAX_HADAMARD_LENGTH) return 0;
  if (!forced) return ffn_hadamard_order_for(family, length);
  return length % forced == 0 && ffn_is_power_of_two(length / forced) ? (int32_t)forced : 0;
}

// The largest that divides the row, or 0.
static int64_t workable_block(ffn_hadamard_family family, int64_t forced, int64_t columns) {
  int64_t best = 0;
  for (int64_t order = 1; order <= FFN_MAX_ORDER; order++)
    for (int64_t block = order; block <= FFN_MAX_HADAMARD_LENGTH && columns % block == 0; block *= 2)
      if (block > best && order_for(family, forced, block)) best = block;
  return best;
}

static void refuse_length(ffn_call *call, const ffn_hadamard_args *args, int64_t forced, int64_t length) {
  const char *name = args->block ? "block" : "x";
  const int64_t block = workable_block(args->family, forced, args->x.columns);
  const int64_t suggested = block ? block : workable_block(args->family, 0, args->x.columns);
  const char *condition = block ? "" : ", without order or matrix,";
#define SUGGESTION ", got %" PRId64 "; block=%" PRId64 "%s would work"
  if (length > FFN_MAX_HADAMARD_LENGTH)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected a length of at most %d" SUGGESTION, name,
                  FFN_MAX_HADAMARD_LENGTH, length, suggested, condition);
  else if (forced)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected a length of %" PRId64 " times a power of two" SUGGESTION,
                  name, forced, length, suggested, condition);
  else
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "%s: expected a length that has a Hadamard matrix" SUGGESTION, name,
                  length, suggested, condition);
}

static void check_options(ffn_call *call, const ffn_hadamard_args *args) {
  if (args->family != FFN_FAMILY_FHT && args->family != FFN_FAMILY_QUAROT)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "family: expected FFN_FAMILY_FHT or FFN_FAMILY_QUAROT, got %d",
                  args->family);
  ffn_check_flag(call, "transpose", args->transpose);
  ffn_check_scale(call, args->scale);
  if (args->block < 0 || (args->block && args->x.columns % args->block))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "block: expected a divisor of the row's length, %" PRId64 ", got %" PRId64, args->x.columns,
                  args->block);
  if (args->order && !args->matrix && !ffn_has_hadamard_matrix(args->order))
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "order: expected that of a built-in matrix, such as 12, 20, 28 or 40, got %" PRId64, args->order);
}

// Returns the matrix's order.
static int64_t set_matrix(ffn_call *call, ffn_transform *job, const ffn_hadamard_args *args) {
  ffn_weight matrix;
  const ffn_weight_view view = ffn_read_native_weight(call, "matrix", args->matrix, 0, &matrix);
  job->matrix = (ffn_operand){view.data, view.row_stride, view.column_stride};
  job->matrix_dtype = matrix.dtype;
  if (args->transpose) job->matrix = ffn_transposed(job->matrix);
  if (matrix.rows != matrix.columns || matrix.rows < 1 || matrix.rows > FFN_MAX_ORDER)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT,
                  "matrix: expected a square of order 1 to %d, got shape [%" PRId64 ", %" PRId64 "]", FFN_MAX_ORDER,
                  matrix.rows, matrix.columns);
  if (args->order && args->order != matrix.rows)
    ffn_call_fail(call, FFN_INVALID_ARGUMENT, "order: expected that of the matrix, %" PRId64 ", got %" PRId64,
                  matrix.rows, args->order);
  return matrix.rows;
}

static ffn_call *describe(hadamard_call *whole, const ffn_context *context, const ffn_hadamard_args *given) {
  ffn_call *call = &whole->call;
  ffn_hadamard_args args;
  ffn_call_open(call, context, workspace, run);
  ffn_call_read(call, "args", given, &args, sizeof args, FFN_SIZE_THROUGH(ffn_hadamard_args, out));
  // A run is read whole before any of it is written, so out may be x.
  const ffn_operand x = ffn_check_matrix(call, "x", &args.x, !ffn_same_matrix(&args.x, &args.out));
  check_options(call, &args);

  ffn_transform *job = &whole->transform;
  *job = (ffn_transform){.m = args.x.rows,
                         .dtype = args.x.dtype,
                         .scale = args.scale,
                         .x = x.data,
                         .x_stride = x.row_stride,
                         .out = args.out.data};
  const int64_t forced = args.matrix ? set_matrix(call, job, &args) : args.order;
  job->out_stride = ffn_check_output(call, "out", &args.out, args.x.rows, args.x.columns, args.x.dtype);
  if (call->status || args.x.columns == 0) return call;

  const int64_t length = args.block ? args.block : args.x.columns;
  job->runs_per_row = args.x.columns / length;
  job->order = order_for(args.family, forced, length);
  if (!job->order) {
    refuse_length(call, &args, forced, length);
    return call;
  }
  job->bits = __builtin_ctzll((uint64_t)(length / job->order));
  if (!args.matrix && job->order > 1) job->signs = &whole->signs;
  whole->family = args.family;
  whole->transpose = args.transpose;
  return call;
}

ffn_status ffn_hadamard(const ffn_context *context, const ffn_hadamard_args *args) {
  hadamard_call call;
  return ffn_call_run(describe(&call, context, args));
}

ffn_status ffn_hadamard_workspace(const ffn_context *context, const ffn_hadamard_args *args, size_t *bytes) {
  hadamard_call call;
  return ffn_call_workspace(describe(&call, context, args), bytes);
}
