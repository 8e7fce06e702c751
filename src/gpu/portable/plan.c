#include "gpu/portable/plan.h"
#include "gpu/device/held_plan.h"
#include "gpu/device/token_tiles.h"
#include "gpu/portable/parameters.h"
#include "gpu/runtime/launch.h"

ffn_status ffn_run_portable_dot(const ffn_context *context, const char *name, const ffn_product *product) {
  const int64_t expected = ffn_tokens_to_expect(product);
  const int tokens = expected == 1 ? 1 : expected <= 4 ? 4 : 8;
  const int64_t tiles = ffn_ceil_div(product->n, FFN_DOT_ROWS / ffn_weight_count(product));
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_portable_dot_kernel(product->x_dtype, tokens, product->groups.experts),
                                 .blocks = tiles * ffn_token_tiles(product, tokens),
                                 .threads = FFN_PORTABLE_THREADS};
  return ffn_gpu_start(context, &launch, (const void *[]){product});
}

ffn_status ffn_run_portable_tile(const ffn_context *context, const char *name, const ffn_product *product) {
  const int64_t tiles = ffn_ceil_div(product->n, FFN_PORTABLE_TILE / ffn_weight_count(product));
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_portable_tile_kernel(ffn_common_dtype(product), product->groups.experts),
                                 .blocks = tiles * ffn_token_tiles(product, FFN_PORTABLE_TILE),
                                 .threads = FFN_PORTABLE_THREADS};
  return ffn_gpu_start(context, &launch, (const void *[]){product});
}

ffn_status ffn_run_dequantize(const ffn_context *context, const char *name, const ffn_decoding *job) {
  enum { MAX_BLOCKS = 1 << 12 };  // enough to fill any GPU; a whole layer of experts would be too many to launch
  const int64_t blocks = ffn_ceil_div(job->experts * job->n * job->k, FFN_PORTABLE_THREADS);
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_dequantize_kernel(),
                                 .blocks = ffn_min(blocks, MAX_BLOCKS),
                                 .threads = FFN_PORTABLE_THREADS};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}

static bool is_in_chunks_of(ffn_dtype dtype, const ffn_addend *vector) {
  return !vector->data || (vector->dtype == dtype && ffn_is_in_chunks(vector));
}

// The 16-bit type in whose aligned chunks all the operands lie, or 0.
static ffn_dtype chunk_dtype_of(const ffn_normalizing *job) {
  if (job->dtype == FFN_FLOAT32 || !ffn_runs_aligned(job->from.data, job->from.row_stride | job->columns)) return 0;
  return is_in_chunks_of(job->dtype, &job->norm.gain) && is_in_chunks_of(job->dtype, &job->norm.bias) ? job->dtype : 0;
}

ffn_status ffn_run_normalize(const ffn_context *context, const char *name, const void *(*kernel_for)(ffn_dtype),
                             const ffn_normalizing *job) {
  enum { MAX_BLOCKS = 1 << 20 };
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = kernel_for(chunk_dtype_of(job)),
                                 .blocks = ffn_min(job->rows, MAX_BLOCKS),
                                 .threads = FFN_PORTABLE_THREADS,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}

static ffn_status align(const ffn_context *context, const char *name, const ffn_tidying *job) {
  const int64_t chunks = job->rows * ffn_ceil_div(job->columns * ffn_dtype_bytes(job->dtype), FFN_TIDY_BYTES);
  const int64_t blocks = ffn_ceil_div(chunks, FFN_PORTABLE_THREADS);
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_align_kernel(job->dtype),
                                 .blocks = blocks,
                                 .shared_bytes = ffn_gpu_spreading_bytes(context, blocks),
                                 .threads = FFN_PORTABLE_THREADS,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}

// Few rows are spread over many blocks, which take no shared memory from the neighbouring kernels.
ffn_status ffn_run_tidy(const ffn_context *context, const char *name, const ffn_tidying *job) {
  enum { MANY_ROWS = 64, MOST_STAGED_BYTES = 60 << 10, STATIC_BYTES = 16 };
  if (!job->permutation.data) return align(context, name, job);
  const int64_t row_bytes = job->to_stride * ffn_dtype_bytes(job->dtype);
  const bool whole_rows = job->rows > MANY_ROWS;
  ffn_tidy_plan plan = {.span = whole_rows ? job->columns : 2 * FFN_PORTABLE_THREADS,
                        .staged = whole_rows && row_bytes <= MOST_STAGED_BYTES};
  plan.spans = (uint32_t)ffn_ceil_div(job->columns, plan.span);
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_tidy_kernel(job->dtype),
                                 .blocks = job->rows * ffn_ceil_div(job->columns, plan.span),
                                 .threads = FFN_PORTABLE_THREADS,
                                 .shared_bytes = plan.staged ? (int)row_bytes : 0,
                                 .static_shared_bytes = STATIC_BYTES,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job, &plan});
}

ffn_status ffn_run_act_and_mul(const ffn_context *context, const char *name, const ffn_gating *job) {
  const int64_t count = 16 / ffn_dtype_bytes(job->dtype);
  const bool aligned = ((uintptr_t)job->x | (uintptr_t)job->up | (uintptr_t)job->out) % 16 == 0 &&
                       (job->n | job->x_stride | job->up_stride | job->out_stride) % count == 0;
  const int64_t own_elements = aligned ? count : FFN_RAGGED_GATING_ELEMENTS;
  const ffn_gpu_launch launch = {.name = name,
                                 .kernel = ffn_act_and_mul_kernel(job->dtype, aligned, job->interleaved),
                                 .blocks = ffn_ceil_div(job->m * job->n, own_elements * FFN_GATING_THREADS),
                                 .threads = FFN_GATING_THREADS,
                                 .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){job});
}
