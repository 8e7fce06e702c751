// The large workspaces that a CPU call allocates for itself.
#include <sys/resource.h>

#include "tests/c/test.h"

enum { KEPT_K = 270000, UNKEPT_K = 2 * KEPT_K };

// The norm keeps k in one piece, so that all of x is packed at once.
static problem with_a_large_workspace(int64_t n, int64_t k) {
  const problem_spec spec = {
      .op = OP_LINEAR, .dtype = FFN_BFLOAT16, .m = 2, .n = n, .k = k, .norm = NORM_RMS, .seed = (uint64_t)n};
  problem p = problem_new(FFN_DEVICE_CPU, spec);
  const size_t bytes = problem_workspace(&p, &(ffn_context){.size = sizeof(ffn_context), .threads = 1});
  EXPECT(bytes > 32 << 20 && (bytes > 64 << 20) == (k == UNKEPT_K));
  return p;
}

static ffn_context one_thread(void) {
  ffn_context context = test_context;
  context.threads = 1;
  return context;
}

TEST(products, a_large_workspace_of_its_own, ON_CPU) {
  const ffn_context context = one_thread();
  FOR_EACH (int64_t, k, KEPT_K, UNKEPT_K) {
    problem p = with_a_large_workspace(3, k);
    if (EXPECT_OK(problem_run(&p, &context))) expect_right(&p);
    problem_free(&p);
  }
}

static void run_then_interrupt(void *other, int64_t count, ffn_task task, void *task_data) {
  const ffn_context context = one_thread();
  task(0, count, task_data);
  EXPECT_OK(problem_run(other, &context));
}

// The outer call has outputs for two threads. The inner one runs between its packing and its multiplying.
TEST(products, two_calls_at_once_do_not_share_the_kept_workspace, ON_CPU) {
  problem outer = with_a_large_workspace(25, KEPT_K), inner = with_a_large_workspace(3, KEPT_K);
  ffn_context context = {.size = sizeof context, .max_tier = test_context.max_tier, .threads = 2};
  context.parallel_for = run_then_interrupt;
  context.user_data = &inner;
  EXPECT_OK(problem_run(&outer, &context));
  expect_right(&outer);
  expect_right(&inner);
  problem_free(&outer);
  problem_free(&inner);
}

static long page_faults(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt;
}

TEST(process, later_calls_find_a_large_workspace_in_memory, ONCE | NATIVE) {
  enum { CALLS = 20 };
  const ffn_context context = one_thread();
  problem p = with_a_large_workspace(3, KEPT_K);
  EXPECT_OK(problem_run(&p, &context));
  const long before = page_faults();
  for (int i = 0; i < CALLS; i++) EXPECT_OK(problem_run(&p, &context));
  EXPECT(page_faults() - before < CALLS);
  problem_free(&p);
}
