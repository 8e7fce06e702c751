// CPU threads: the same bits at any count, from any caller, and after a fork.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/c/test.h"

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

TEST(threads, same_bits_in_every_other_operation, ON_CPU) {
  FOR_EACH (operation, op, OP_ACT_AND_MUL, OP_GROUPED_LINEAR, OP_MOE, OP_ROUTE, OP_HADAMARD) {
    const problem_spec spec = {.op = op,
                               .dtype = FFN_FLOAT32,
                               .m = op == OP_ROUTE ? 2000 : 90,
                               .n = 448,
                               .k = 104,
                               .alpha = 1,
                               .experts = 9,
                               .top_k = 2,
                               .order = 28};
    problem p = problem_new(FFN_DEVICE_CPU, spec);
    const buffer *out = &p.buffers[OUT];
    char *first = allocate_or_die(out->bytes);
    ffn_context context = test_context;
    FOR_EACH (int, threads, 1, 2, 3, 7) {
      context.threads = threads;
      problem_reset_output(&p);
      EXPECT_OK(problem_run(&p, &context));
      if (threads == 1) memcpy(first, out->host, out->bytes);
      EXPECT_THAT(memcmp(first, out->host, out->bytes) == 0, "%s on %d threads differs", operation_names[op], threads);
    }
    free(first);
    problem_free(&p);
  }
}

TEST(threads, a_forked_child_does_not_hang, ON_CPU) {
  ffn_context context = test_context;
  context.threads = 2;
  problem p = problem_new(FFN_DEVICE_CPU, LAYER);
  EXPECT_OK(problem_run(&p, &context));
  problem_reset_output(&p);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(problem_run(&p, &context) != FFN_OK || problem_check(&p, 1e7));
  }
  int status = -1;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
  problem_free(&p);
}

static void *call_repeatedly(void *p) {
  for (int i = 0; i < 5; i++)
    if (problem_run(p, &test_context)) return p;
  return NULL;
}

TEST(threads, many_callers_at_once, ON_CPU) {
  problem problems[6];
  pthread_t callers[COUNT(problems)];
  for (int i = 0; i < COUNT(problems); i++) {
    problem_spec spec = LAYER;
    spec.seed = (uint64_t)i;
    problems[i] = problem_new(FFN_DEVICE_CPU, spec);
  }
  for (int i = 0; i < COUNT(problems); i++)
    EXPECT(pthread_create(&callers[i], NULL, call_repeatedly, &problems[i]) == 0);
  for (int i = 0; i < COUNT(problems); i++) {
    void *failed = NULL;
    EXPECT(pthread_join(callers[i], &failed) == 0 && !failed);
    expect_right(&problems[i]);
    problem_free(&problems[i]);
  }
}
