// What growing sizes cost: workspace and time in proportion at most, and no time at all when they are refused.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "tests/c/argument_map.h"
#include "tests/c/quantized_specs.h"

// A small problem's sizes. All differ, so a size in its arguments tells which dimension it is.
enum { M = 5, N = 48, K = 14, DOWN_ROWS = 10, EXPERTS = 7, TOP_K = 3 };

static problem small_problem(operation op) {
  problem_spec spec = test_spec(op, M, N, K);
  spec.down_rows = DOWN_ROWS;
  spec.experts = EXPERTS;
  spec.top_k = TOP_K;
  if (op == OP_HADAMARD) spec.addend_dtype = 0;
  return problem_new(test_context.device, spec);
}

// Arguments that agree with each other, but describe more memory than there is.
typedef struct {
  problem_arguments arguments;
  argument_map map;
} outline;

typedef struct {
  int64_t from, to;
} change;

// Returns a bit for each change that applied. The list ends with zeros.
static unsigned change_size(int64_t *size, const change *changes) {
  for (int i = 0; changes[i].from; i++) {
    const bool doubled = changes[i].from == N && *size == 2 * N;  // the input of act_and_mul
    if (*size != changes[i].from && !doubled) continue;
    *size = doubled && changes[i].to <= INT64_MAX / 2 ? 2 * changes[i].to : changes[i].to;
    return 1U << i;
  }
  return 0;
}

static unsigned resize(const problem *p, outline *o, const change *changes) {
  unsigned applied = 0;
  o->map = map_arguments(p, &o->arguments);
  for (role which = X; which < ROLE_COUNT; which++) {
    ffn_matrix *matrix = o->map.matrices[which];
    ffn_weight *weight = &o->arguments.weights[which];
    if (o->map.weights[which])
      applied |= change_size(&weight->experts, changes) | change_size(&weight->rows, changes) |
                 change_size(&weight->columns, changes);
    if (!matrix) continue;
    applied |= change_size(&matrix->rows, changes) | change_size(&matrix->columns, changes);
    matrix->row_stride = matrix->columns;
  }
  return applied;
}

static double seconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// The limit is far above what checks take under an emulator, and far below a pass over 2²⁹ rows.
static void expect_prompt_refusal(const outline *o, size_t *bytes, const change *first) {
  const double start = seconds(CLOCK_THREAD_CPUTIME_ID);
  const ffn_status status = problem_invoke(&o->arguments, &test_context, bytes);
  const double spent = seconds(CLOCK_THREAD_CPUTIME_ID) - start;
  EXPECT_THAT(status == FFN_INVALID_ARGUMENT && spent < 0.2, "%s%s with %" PRId64 " for %" PRId64 ": %s after %.3f s",
              operation_names[o->arguments.op], bytes ? "_workspace" : "", first->to, first->from,
              ffn_status_name(status), spent);
}

static void expect_overflow_refused(const problem *p, change first, change second) {
  outline o;
  size_t bytes = 0;
  if (resize(p, &o, (change[]){first, second, {0}}) != (second.from ? 3U : 1U)) return;  // it has no such dimension
  expect_prompt_refusal(&o, &bytes, &first);
  expect_prompt_refusal(&o, NULL, &first);
}

// Alone and in pairs, with products that wrap round to zero, to a small number, and to a negative one.
TEST(scaling, sizes_that_overflow_are_refused_at_once, ON_BOTH) {
  static const int64_t pairs[][2] = {{M, N}, {M, K}, {N, K}, {M, DOWN_ROWS}, {N, DOWN_ROWS}};
  for (operation op = 0; op < OP_COUNT; op++) {
    problem p = small_problem(op);
    const uint64_t before = buffers_digest(p.buffers, ROLE_COUNT);
    FOR_EACH (int64_t, dimension, M, N, K, DOWN_ROWS, EXPERTS, TOP_K)
      for (int bits = 53; bits <= 63; bits++)
        FOR_EACH (int64_t, excess, 0, 8) {
          const int64_t size = bits == 63 ? INT64_MAX - excess : (INT64_C(1) << bits) + excess;
          expect_overflow_refused(&p, (change){dimension, size}, (change){0});
        }
    for (int i = problem_mixes(&p.spec); i < COUNT(pairs); i++)  // experts never hold the hidden layer of all tokens
      FOR_EACH (int, bits, 27, 30, 31, 32, 40)
        expect_overflow_refused(&p, (change){pairs[i][0], INT64_C(1) << bits},
                                (change){pairs[i][1], INT64_C(1) << bits});
    EXPECT(buffers_digest(p.buffers, ROLE_COUNT) == before);
    problem_free(&p);
  }
}

// x and out are column slices of one vast buffer, whose rows interleave without meeting. Only out's address is wrong.
TEST(scaling, checks_for_overlap_do_not_visit_every_row, ON_BOTH) {
  const change many_rows[] = {{M, 1 << 29}, {0}};
  for (operation op = 0; op < OP_COUNT; op++) {
    problem p = small_problem(op);
    outline o;
    resize(&p, &o, many_rows);
    ffn_matrix *x = o.map.matrices[X], *out = o.map.matrices[OUT];
    out->data = (void *)((uintptr_t)x->data + 513);
    x->row_stride = 1024 / element_bytes(x->dtype);
    out->row_stride = 3072 / element_bytes(out->dtype);
    expect_prompt_refusal(&o, NULL, many_rows);
    problem_free(&p);
  }
}

static size_t workspace_for(const problem *p, const ffn_context *context, int64_t m, int64_t n, int64_t k) {
  outline o;
  size_t bytes = 0;
  resize(p, &o, (change[]){{M, m}, {N, n}, {K, k}, {DOWN_ROWS, k}, {0}});
  EXPECT_OK(problem_invoke(&o.arguments, context, &bytes));
  return bytes;
}

static void expect_proportionate_workspace(const problem *p, const ffn_context *context, int64_t n, int64_t k) {
  size_t for_fewer = 0;
  for (int64_t m = 1; m < 50000000; m += m < (test_quick ? 20 : 300) ? 1 : m / 2) {
    const size_t bytes = workspace_for(p, context, m, n, k), tenfold = workspace_for(p, context, 10 * m, n, k);
    const bool holds = for_fewer <= bytes && bytes <= tenfold && tenfold <= 10 * bytes;
    if (!EXPECT_THAT(holds,
                     "%s n=%" PRId64 " k=%" PRId64 " on %d threads: %zu bytes for %" PRId64
                     " tokens, %zu for fewer and %zu for ten times as many",
                     operation_names[p->spec.op], n, k, context->threads, bytes, m, for_fewer, tenfold))
      return;
    for_fewer = bytes;
  }
}

TEST(scaling, workspace_serves_fewer_tokens_and_grows_at_most_in_proportion, ON_BOTH) {
  for (operation op = 0; op < OP_COUNT; op++) {
    problem p = small_problem(op);
    ffn_context context = test_context;
    FOR_EACH (int, threads, 1, 2, 7, 64)
      FOR_EACH (uint32_t, flags, 0, FFN_BATCH_INVARIANT, FFN_UNALIGNED_WEIGHTS)
        FOR_EACH (int64_t, n, 48, 1536, 14336, 1 << 17) {
          context.threads = threads;
          context.flags = flags;
          expect_proportionate_workspace(&p, &context, n, n * 3 / 8);
          if (test_context.device == FFN_DEVICE_CPU) expect_proportionate_workspace(&p, &context, 40, n + 100);
        }
    problem_free(&p);
  }
}

TEST(scaling, the_workspace_of_an_mlp_stays_under_a_gibibyte, ON_BOTH) {
  const ffn_weight up = ffn_dense_weight(NULL, FFN_BFLOAT16, 14336, 4096),
                   down = ffn_dense_weight(NULL, FFN_BFLOAT16, 4096, 14336);
  FOR_EACH (uint32_t, flags, 0, FFN_BATCH_INVARIANT)
    FOR_EACH (int64_t, tokens, 30000, 205000, 1 << 28) {
      ffn_context context = test_context;
      context.flags = flags;
      const ffn_matrix rows = ffn_dense_matrix(NULL, FFN_BFLOAT16, tokens, 4096);
      const ffn_mlp_args args = {.size = sizeof args, .x = rows, .gate = &up, .up = &up, .down = &down, .out = rows};
      size_t bytes = 0;
      EXPECT_OK(ffn_mlp_workspace(&context, &args, &bytes));
      EXPECT(bytes > 0 && bytes < 1 << 30);
    }
}

static size_t quantized_workspace(const ffn_context *context, ffn_dtype format, int64_t m, int64_t n, int64_t k) {
  ffn_weight weight = ffn_packed_weight(NULL, format, 1, n, k);
  if (has_scales_apart(format)) weight.scales.dtype = FFN_FLOAT16, weight.block_columns = 128;
  if (is_stored_transposed(format)) weight.zeros.dtype = FFN_INT32;
  const ffn_gated_linear_args args = {.size = sizeof args,
                                      .x = ffn_dense_matrix(NULL, FFN_BFLOAT16, m, k),
                                      .gate = &weight,
                                      .up = &weight,
                                      .out = ffn_dense_matrix(NULL, FFN_BFLOAT16, m, n)};
  size_t bytes = 0;
  EXPECT_OK(ffn_gated_linear_workspace(context, &args, &bytes));
  return bytes;
}

// The limit is less than one of the two weights takes in four bits.
TEST(scaling, a_quantised_workspace_serves_fewer_tokens_and_holds_no_weight, ON_BOTH) {
  enum { ROWS = 28672, COLUMNS = 8192 };
  ffn_context context = test_context;
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_AWQ, FFN_FP8, FFN_Q4_K)
    FOR_EACH (uint32_t, flags, 0, FFN_QUANTIZE_X, FFN_QUANTIZE_X | FFN_BATCH_INVARIANT)
      FOR_EACH (int, threads, 1, 7) {
        context.flags = flags;
        context.threads = threads;
        size_t for_fewer = 0;
        for (int64_t m = 1; m < 100000; m += m < (test_quick ? 40 : 300) ? 1 : m / 2) {
          const size_t bytes = quantized_workspace(&context, format, m, ROWS, COLUMNS);
          if (!EXPECT_THAT(for_fewer <= bytes && (m > 512 || bytes < ROWS * COLUMNS / 2),
                           "%s with flags %u: %zu bytes for %" PRId64 " tokens, and %zu for fewer",
                           ffn_dtype_name(format, NULL), flags, bytes, m, for_fewer))
            break;
          for_fewer = bytes;
        }
      }
}

// The better of two passes over the problem's tokens, in so many calls.
static double best_time(const problem *p, const ffn_context *context, int64_t calls) {
  problem_arguments parts[10];
  for (int64_t i = 0; i < calls; i++) {
    const problem part = problem_window(*p, i * p->spec.m / calls, p->spec.m / calls);
    problem_fill_arguments(&part, &parts[i]);
  }
  double best = INFINITY;
  for (int pass = 0; pass < 2; pass++) {
    const double start = seconds(CLOCK_MONOTONIC);
    for (int64_t i = 0; i < calls; i++) EXPECT_OK(problem_invoke(&parts[i], context, NULL));
    EXPECT(!device_finish(context->device));
    best = fmin(best, seconds(CLOCK_MONOTONIC) - start);
  }
  return best;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// One call against ten on a tenth of the tokens each, so that both touch the same memory and use the same caches.
// A shared core changes speed, so the two are timed in pairs, and the median keeps luck from deciding either way.
static double cost_of_ten_times_the_tokens(const problem *p, const ffn_context *context) {
  double ratios[11];
  for (int i = 0; i < COUNT(ratios); i++) ratios[i] = 10 * best_time(p, context, 1) / best_time(p, context, 10);
  qsort(ratios, COUNT(ratios), sizeof *ratios, ascending);
  return ratios[COUNT(ratios) / 2];
}

static void expect_proportionate_time(problem_spec spec) {
  if (!test_next_case()) return;
  problem p = problem_new(test_context.device, spec);
  ffn_context context = test_context;
  context.threads = 1;
  buffer workspace = buffer_new(context.device, problem_workspace(&p, &context));
  context.workspace = workspace.data;
  context.workspace_bytes = workspace.bytes;
  double ratio = INFINITY;
  for (int attempt = 0; attempt < 30 && ratio > 10; attempt++) ratio = cost_of_ten_times_the_tokens(&p, &context);
  EXPECT_THAT(ratio <= 10, "%s: %" PRId64 " tokens take %.1f times as long as a tenth of them",
              operation_names[spec.op], spec.m, ratio);
  buffer_free(&workspace);
  problem_free(&p);
}

TEST(scaling, ten_times_the_tokens_take_at_most_ten_times_as_long, ON_BOTH | NATIVE) {
  // The sizes are large enough that fixed costs hide little, and small enough that they keep linear work clear of the
  // limit, on which it would otherwise sit exactly.
  const int64_t many = test_context.device == FFN_DEVICE_GPU      ? 4000
                       : test_context.max_tier == FFN_TIER_SCALAR ? 100
                                                                  : 400;
  for (operation op = 0; op < OP_COUNT; op++)
    FOR_EACH (int64_t, m, 40, op == OP_MOE || op == OP_MOE_BLOCK ? many * 5 / 2 : many) {
      problem_spec spec = test_spec(op, m, 48, 64);
      spec.routing = op == OP_GROUPED_LINEAR ? ROUTING_ONE : ROUTING_EVEN;  // so that every window has a group
      if (op == OP_HADAMARD) spec.addend_dtype = 0;
      expect_proportionate_time(spec);
    }
}
