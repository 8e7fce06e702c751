// Usage: ffnkit-tests [--tier NAME] [--case NUMBER] [--quick] [--skip TEST] [SUITE or TEST]...
// FFN_TEST_QUICK=1 in the environment is --quick. Exits with 77 if everything that was asked for was skipped.
#include "tests/c/test.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_TESTS = 256, MAX_KERNELS = 128, MAX_REPORTS = 8, SKIPPED = 77 };

typedef struct {
  const char *suite, *name;
  test_scope scope;
  void (*body)(void);
} test;

ffn_context test_context;
bool test_quick;
double test_budget;

static test tests[MAX_TESTS];
static int test_count;
static const test *current;
static const char *skipped_test = "";
static long case_number, only_case, failures, expectations;
static _Atomic bool reached[MAX_KERNELS];

void test_register(const char *suite, const char *name, test_scope scope, void (*body)(void)) {
  if (test_count == MAX_TESTS) die("too many tests");
  tests[test_count++] = (test){suite, name, scope, body};
}

bool test_expect(bool holds, const char *file, int line, const char *format, ...) {
  expectations++;
  if (holds || failures++ >= MAX_REPORTS) return holds;
  va_list values;
  va_start(values, format);
  printf("%s:%d: ", file, line);
  vprintf(format, values);
  va_end(values);
  printf("\n  replay: ffnkit-tests --tier %s --case %ld %s%s\n", ffn_tier_name(test_context.max_tier), case_number,
         test_quick ? "--quick " : "", current->name);
  return false;
}

bool test_next_case(void) { return ++case_number == only_case || only_case == 0; }

uint64_t test_case_number(void) { return (uint64_t)case_number; }

static int kernel_index(const char *name) {
  for (int i = 0; i < MAX_KERNELS && ffn_kernel_name(i, NULL); i++)
    if (strcmp(ffn_kernel_name(i, NULL), name) == 0) return i;
  die("kernel %s is missing from ffn_kernel_name's list", name);
}

static void note_kernel(void *user_data, const char *name) {
  (void)user_data;
  reached[kernel_index(name)] = true;
}

bool test_reached(const char *kernel) { return only_case || reached[kernel_index(kernel)]; }

bool test_avoided(const char *kernel) { return !reached[kernel_index(kernel)]; }

void expect_right(const problem *p) {
  char description[DESCRIPTION_BYTES];
  const char *fault = problem_check(p, test_budget);
  problem_describe(&p->spec, description, sizeof description);
  EXPECT_THAT(!fault, "%s\n  %s", fault ? fault : "", description);
}

problem_spec test_spec(operation op, int64_t m, int64_t n, int64_t k) {
  return (problem_spec){.op = op,
                        .dtype = FFN_BFLOAT16,
                        .m = m,
                        .n = n,
                        .k = k,
                        .addend_dtype = FFN_BFLOAT16,
                        .alpha = 1,
                        .beta = 1,
                        .experts = 6,
                        .top_k = 2,
                        .order = 12,
                        .norm = op == OP_MOE_BLOCK ? NORM_LAYER : NO_NORM,
                        .has_residual = op == OP_MOE_BLOCK,
                        .shared_n = op == OP_MOE_BLOCK ? n : 0,
                        .has_shared_gate = true};
}

void test_problem(problem_spec spec) {
  if (!test_next_case()) return;
  spec.seed += (uint64_t)case_number;
  ffn_context context = test_context;
  context.flags = (case_number % 2 ? FFN_CONSTANT_WEIGHTS : 0) | (case_number % 7 ? 0 : FFN_BATCH_INVARIANT);
  if (spec.misalignment && case_number % 3) context.flags |= FFN_UNALIGNED_WEIGHTS;
  problem p = problem_new(context.device, spec);
  buffer workspace = buffer_new(context.device, problem_workspace(&p, &context));
  context.workspace = workspace.data;
  context.workspace_bytes = workspace.bytes;
  if (EXPECT_OK(problem_run(&p, &context))) expect_right(&p);
  EXPECT(buffer_guards_intact(&workspace));
  const char *pending = device_finish(context.device);
  EXPECT_THAT(!pending, "a CUDA error was left pending: %s", pending ? pending : "");
  buffer_free(&workspace);
  problem_free(&p);
}

static bool is_named(const test *t, char **names, int count) {
  for (int i = 0; i < count; i++)
    if (strcmp(names[i], t->suite) == 0 || strcmp(names[i], t->name) == 0) return true;
  return count == 0;
}

static bool is_skipped(const test *t) {
  return strcmp(t->name, skipped_test) == 0 || (t->scope & NATIVE && test_quick);
}

static bool passes(const test *t) {
  current = t;
  test_budget = test_quick ? 3e5 : 6e6;
  case_number = failures = expectations = 0;
  for (int i = 0; i < MAX_KERNELS; i++) reached[i] = false;
  const time_t start = time(NULL);
  t->body();
  EXPECT_THAT(expectations > 0, "the test checked nothing");
  printf("%s %s.%s on %s (%.0f s)\n", failures ? "FAILED" : "ok    ", t->suite, t->name,
         ffn_tier_name(test_context.max_tier), difftime(time(NULL), start));
  return failures == 0;
}

typedef struct {
  int passed, failed, skipped;
} tally;

static void run_tier(ffn_tier tier, char **names, int name_count, tally *total) {
  const bool gpu = tier >= FFN_TIER_PORTABLE;
  test_context = (ffn_context){.size = sizeof test_context,
                               .device = gpu ? FFN_DEVICE_GPU : FFN_DEVICE_CPU,
                               .max_tier = tier,
                               .on_kernel = note_kernel};
  ffn_device_info info = {.size = sizeof info};
  const ffn_status status = ffn_describe_device(&test_context, &info);
  const bool present = status == FFN_OK && info.tier == tier;
  if (!present)
    printf("skipping %s: %s\n", ffn_tier_name(tier), status ? ffn_last_error() : "this machine does not have it");

  const unsigned scope =
      (gpu ? ON_GPU : ON_CPU) | (tier == FFN_TIER_SCALAR ? ONCE : 0) | (tier == FFN_TIER_SM90 ? ON_HOPPER : 0);
  for (const test *t = tests; t < tests + test_count; t++)
    if (t->scope & scope && is_named(t, names, name_count))
      ++*(!present || is_skipped(t) ? &total->skipped : passes(t) ? &total->passed : &total->failed);
}

int main(int argc, char **argv) {
  const char *tier_name = NULL;
  int name_count = 0;
  setvbuf(stdout, NULL, _IOLBF, 0);  // a fault that was reported may go on to crash
  test_quick = getenv("FFN_TEST_QUICK");
  for (int i = 1; i < argc; i++) {
    if (strcmp(argv[i], "--quick") == 0)
      test_quick = true;
    else if (strcmp(argv[i], "--tier") == 0 && i + 1 < argc)
      tier_name = argv[++i];
    else if (strcmp(argv[i], "--case") == 0 && i + 1 < argc)
      only_case = strtol(argv[++i], NULL, 10);
    else if (strcmp(argv[i], "--skip") == 0 && i + 1 < argc)
      skipped_test = argv[++i];
    else
      argv[name_count++] = argv[i];
  }
  if (test_quick) buffer_guard_bytes = 0;

  tally total = {0};
  for (ffn_tier tier = FFN_TIER_SCALAR; tier <= FFN_TIER_SM90; tier++)
    if (ffn_tier_name(tier) && (!tier_name || strcmp(tier_name, ffn_tier_name(tier)) == 0))
      run_tier(tier, argv, name_count, &total);
  if (total.passed + total.failed + total.skipped == 0) die("no test matches the command line");
  printf("%d passed, %d failed, %d skipped\n", total.passed, total.failed, total.skipped);
  return total.failed ? 1 : total.passed ? 0 : SKIPPED;
}
