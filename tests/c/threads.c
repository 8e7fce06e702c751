// CPU threads: the same bits at any count, from any caller, and after a fork.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/c/quantized_specs.h"

static const problem_spec LAYER = {.op = OP_MLP, .dtype = FFN_BFLOAT16, .m = 5, .n = 1000, .k = 300};

static void run_tasks_backwards(void *calls, int64_t count, ffn_task task, void *task_data) {
  ++*(int *)calls;
  for (int64_t i = count; i > 0; i--) task(i - 1, i, task_data);
}

TEST(threads, same_bits_at_any_count_and_through_a_hook, ON_CPU) {
  FOR_EACH (int64_t, m, 1, 5, 16, 50, 270)
    FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED_INTERLEAVED) {
      if (!test_next_case() || (test_quick && m > 50)) continue;
      problem_spec spec = LAYER;
      spec.m = m;
      spec.layout = layout;
      // A float32 result shows every difference in the order of a sum.
      if (layout == LAYOUT_SEPARATE)
        spec.op = OP_LINEAR, spec.out_dtype = FFN_FLOAT32;
      else
        spec.dtype = FFN_FLOAT32;
      problem p = problem_new(FFN_DEVICE_CPU, spec);
      const buffer *out = &p.buffers[OUT];
      char *first = allocate_or_die(out->bytes);
      int hook_calls = 0;
      FOR_EACH (int, threads, 1, 2, 3, 7, 64) {
        ffn_context context = test_context;
        context.threads = threads;
        context.user_data = &hook_calls;
        context.parallel_for = threads == 64 ? run_tasks_backwards : NULL;
        problem_reset_output(&p);
        EXPECT_OK(problem_run(&p, &context));
        if (threads == 1) memcpy(first, out->host, out->bytes);
        EXPECT_THAT(memcmp(first, out->host, out->bytes) == 0, "%d threads differ from 1", threads);
      }
      EXPECT(hook_calls > 0);
      expect_right(&p);
      free(first);
      problem_free(&p);
    }
}

// Large enough for every operation to share its work. float32 shows every difference in the order of a sum.
static problem shared_work(operation op, uint64_t seed) {
  const bool has_products = op != OP_ACT_AND_MUL && op != OP_ROUTE && op != OP_HADAMARD;
  problem_spec spec = test_spec(op, op == OP_ROUTE ? 2000 : 90, has_products ? 144 : 768, test_quick ? 40 : 104);
  spec.dtype = FFN_FLOAT32;
  spec.addend_dtype = op == OP_HADAMARD ? 0 : FFN_FLOAT32;
  spec.seed = seed;
  return problem_new(FFN_DEVICE_CPU, spec);
}

static uint64_t result_with(const problem *p, const ffn_context *context) {
  problem_reset_output(p);
  return problem_run(p, context) ? 0 : buffers_digest(&p->buffers[IDS], ROLE_COUNT - IDS);
}

static ffn_context with_threads(int threads) {
  ffn_context context = test_context;
  context.threads = threads;
  return context;
}

TEST(threads, same_bits_in_every_operation, ON_CPU) {
  for (operation op = 0; op < OP_COUNT; op++) {
    problem p = shared_work(op, 0);
    uint64_t first = 0;
    int hook_calls = 0;
    FOR_EACH (int, threads, 1, 2, 3, 7, 64) {
      ffn_context context = with_threads(threads);
      context.user_data = &hook_calls;
      context.parallel_for = threads == 64 ? run_tasks_backwards : NULL;
      const uint64_t result = result_with(&p, &context);
      if (threads == 1) first = result;
      EXPECT_THAT(result == first, "%s on %d threads differs", operation_names[op], threads);
    }
    EXPECT_THAT(hook_calls > 0, "%s did not share its work", operation_names[op]);
    expect_right(&p);
    problem_free(&p);
  }
}

// Sums in which a NaN meets the one that Inf - Inf makes, whose sign differs on x86-64.
TEST(threads, same_bits_of_nan, ON_CPU) {
  FOR_EACH (int64_t, m, 1, 5)
    FOR_EACH (int64_t, k, 80, 1024) {
      const problem_spec spec = {.op = OP_LINEAR, .dtype = FFN_FLOAT32, .m = m, .n = 100 * (1024 / k) + 1, .k = k};
      problem p = problem_new(FFN_DEVICE_CPU, spec);
      for (int64_t row = 0; row < spec.n; row++)
        for (int64_t column = row % 7; column < k; column += 7)
          *(float *)problem_element(&p, GATE, row, column) = (row + column) % 11 ? INFINITY : NAN;
      const ffn_context one = with_threads(1), three = with_threads(3);
      const uint64_t alone = result_with(&p, &one);
      EXPECT(alone && alone == result_with(&p, &three));
      problem_free(&p);
    }
}

TEST(threads, same_bits_with_quantised_weights, ON_CPU) {
  int turn = 0;
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_AWQ, FFN_FP8, FFN_Q4_K)
    FOR_EACH_X_ROUNDING (rounding)
      FOR_EACH (operation, op, OP_LINEAR, OP_MOE)
        FOR_EACH (int64_t, m, 1, 3, 42) {
          if (is_left_out(++turn, 11) || !test_next_case()) continue;
          problem_spec spec = quantized_spec(op, format, m, 203, op == OP_MOE ? 512 : 1152);
          spec.x_rounding = rounding;
          problem p = problem_new(FFN_DEVICE_CPU, spec);
          uint64_t first = 0;
          int hook_calls = 0;
          FOR_EACH (int, threads, 1, 3, 64) {
            ffn_context context = with_threads(threads);
            context.user_data = &hook_calls;
            context.parallel_for = threads == 64 ? run_tasks_backwards : NULL;
            const uint64_t result = result_with(&p, &context);
            if (threads == 1) first = result;
            EXPECT_THAT(result && result == first, "%s on %d threads differs", ffn_dtype_name(format, NULL), threads);
          }
          EXPECT_THAT(hook_calls > 0, "%s did not share its work", operation_names[op]);
          problem_free(&p);
        }
}

TEST(threads, a_forked_child_does_not_hang, ON_CPU) {
  const ffn_context context = with_threads(2);
  for (operation op = 0; op < OP_COUNT; op++) {
    problem p = shared_work(op, 0);
    const uint64_t in_parent = result_with(&p, &context);
    expect_right(&p);
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(result_with(&p, &context) != in_parent);
    }
    int status = -1;
    EXPECT_THAT(waitpid(child, &status, 0) == child && status == 0, "%s hung or differs in a child",
                operation_names[op]);
    problem_free(&p);
  }
}

typedef struct {
  problem p;
  uint64_t result_alone;
  pthread_t thread;
} caller;

static void *call_repeatedly(void *data) {
  const caller *self = data;
  for (int i = 0; i < (test_quick ? 2 : 10); i++)
    if (result_with(&self->p, &test_context) != self->result_alone) return data;
  return NULL;
}

// Each operation has two callers, with different input, so that state shared within one shows.
TEST(threads, many_callers_at_once, ON_CPU) {
  caller callers[2 * OP_COUNT];
  for (int i = 0; i < COUNT(callers); i++) {
    problem *p = &callers[i].p;
    *p = shared_work((operation)(i / 2), (uint64_t)i);
    callers[i].result_alone = result_with(p, &test_context);
    expect_right(p);
  }
  for (int i = 0; i < COUNT(callers); i++)
    if (pthread_create(&callers[i].thread, NULL, call_repeatedly, &callers[i])) die("could not start a thread");
  for (int i = 0; i < COUNT(callers); i++) {
    void *failed = NULL;
    EXPECT_THAT(pthread_join(callers[i].thread, &failed) == 0 && !failed, "%s differs among other callers",
                operation_names[i / 2]);
    problem_free(&callers[i].p);
  }
}
