// Calls in a process or thread whose state is unusual. Those that change the process run in a child.
#define _GNU_SOURCE  // for sched_setaffinity
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"
#include "cpu/float_mode.h"
#include "tests/c/quantized_specs.h"

static const problem_spec LAYER = {.op = OP_MLP, .dtype = FFN_FLOAT32, .m = 5, .n = 1000, .k = 300};

static bool holds_in_a_child(bool (*claim)(void)) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(!claim());
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

static bool runs_right(const problem *p, const ffn_context *context) {
  problem_reset_output(p);
  return problem_run(p, context) == FFN_OK && !problem_check(p, 1e6);
}

static int64_t default_threads(void) {
  ffn_device_info info = {.size = sizeof info};
  return ffn_describe_device(NULL, &info) ? 0 : info.cores;
}

// Of this process's threads, those whose affinity is the calling thread's, and all.
static void count_threads(int *alike, int *all) {
  cpu_set_t own, other;
  DIR *tasks = opendir("/proc/self/task");
  if (!tasks || sched_getaffinity(0, sizeof own, &own)) die("could not list the threads");
  *alike = *all = 0;
  for (const struct dirent *task = readdir(tasks); task; task = readdir(tasks)) {
    const pid_t id = (pid_t)strtol(task->d_name, NULL, 10);
    if (id == 0 || sched_getaffinity(id, sizeof other, &other)) continue;
    ++*all;
    *alike += CPU_EQUAL(&own, &other);
  }
  closedir(tasks);
}

static bool follows_a_wider_affinity(void) {
  cpu_set_t all_cores, one_core;
  const int64_t threads = default_threads();
  CPU_ZERO(&one_core);
  CPU_SET(sched_getcpu(), &one_core);
  if (sched_getaffinity(0, sizeof all_cores, &all_cores) || sched_setaffinity(0, sizeof one_core, &one_core))
    return false;

  const problem p = problem_new(FFN_DEVICE_CPU, LAYER);
  ffn_context with_workspace = {.size = sizeof with_workspace}, two_threads = with_workspace;
  const buffer workspace = buffer_new(FFN_DEVICE_CPU, problem_workspace(&p, &with_workspace));
  with_workspace.workspace = workspace.data;
  with_workspace.workspace_bytes = workspace.bytes;
  two_threads.threads = 2;
  if (default_threads() != 1 || !runs_right(&p, &two_threads)) return false;

  if (sched_setaffinity(0, sizeof all_cores, &all_cores) || !runs_right(&p, NULL)) return false;
  int alike = 0, all = 0;
  count_threads(&alike, &all);
  return default_threads() == threads && alike >= ffn_min(threads, 2) && runs_right(&p, &with_workspace);
}

TEST(process, threads_follow_the_affinity_and_an_older_workspace_still_serves, ONCE | NATIVE) {
  EXPECT(holds_in_a_child(follows_a_wider_affinity));
}

static bool runs_with_no_room_for_a_stack(void) {
  const problem p = problem_new(FFN_DEVICE_CPU, LAYER);
  ffn_context context = {.size = sizeof context, .threads = 64};
  const buffer workspace = buffer_new(FFN_DEVICE_CPU, problem_workspace(&p, &context));
  context.workspace = workspace.data;
  context.workspace_bytes = workspace.bytes;
  char pages[32] = "";
  FILE *usage = fopen("/proc/self/statm", "re");
  if (!usage || !fgets(pages, sizeof pages, usage) || fclose(usage)) return false;
  const rlim_t limit = strtoul(pages, NULL, 10) * (rlim_t)getpagesize() + (1 << 20);
  int alike = 0, all = 0;
  if (setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}) || !runs_right(&p, &context)) return false;
  count_threads(&alike, &all);
  return all < 20;  // the call has work for more; a few may find stacks that earlier threads left behind
}

TEST(process, threads_that_cannot_start_are_done_without, ONCE | NATIVE) {
  EXPECT(holds_in_a_child(runs_with_no_room_for_a_stack));
}

static void *call_once(void *p) {
  return problem_run(p, &(ffn_context){.size = sizeof(ffn_context), .threads = 3}) ? p : NULL;
}

static bool leaves_no_threads_behind(void) {
  problem p = problem_new(FFN_DEVICE_CPU, LAYER);
  pthread_t caller = 0;
  void *failed = NULL;
  if (pthread_create(&caller, NULL, call_once, &p) || pthread_join(caller, &failed) || failed) return false;
  for (int alike = 0, all = 0; all != 1; usleep(1000)) count_threads(&alike, &all);
  return true;
}

TEST(process, helpers_end_with_their_caller, ONCE | NATIVE) { EXPECT(holds_in_a_child(leaves_no_threads_behind)); }

static void set_unusual_float_mode(void) {
  fesetround(FE_UPWARD);
  ffn_set_float_mode(ffn_float_mode() | FFN_FLUSHING_FLOAT_MODE);
}

// As a thread of the caller's pool might.
static void run_in_unusual_float_mode(void *restored, int64_t count, ffn_task task, void *task_data) {
  const uintptr_t usual = ffn_float_mode();
  set_unusual_float_mode();
  const uintptr_t unusual = ffn_float_mode();
  task(0, count, task_data);
  *(bool *)restored &= ffn_float_mode() == unusual;
  ffn_set_float_mode(usual);
}

static uint64_t digest_of_run(const problem *p, const ffn_context *context) {
  problem_reset_output(p);
  return problem_run(p, context) ? 0 : buffers_digest(&p->buffers[IDS], ROLE_COUNT - IDS);
}

TEST(process, bits_do_not_depend_on_a_threads_float_mode, ON_CPU) {
  for (int kind = 0; kind < 2 * OP_COUNT; kind++) {
    problem_spec spec = test_spec((operation)(kind / 2), 200, 96, 24);
    spec.dtype = spec.addend_dtype = FFN_FLOAT32;
    if (spec.op != OP_ROUTE) spec.addend_dtype = 0, spec.beta = 0;
    problem p = problem_new(FFN_DEVICE_CPU, spec);
    float *x = (float *)p.buffers[X].host;
    for (size_t i = 0; kind % 2 && i < p.buffers[X].bytes / sizeof *x; i++) x[i] *= 0x1p-130F;

    bool restored = true;
    ffn_context context = test_context;
    context.threads = 1;
    const uint64_t expected = digest_of_run(&p, &context);
    const uintptr_t usual = ffn_float_mode();
    set_unusual_float_mode();
    const uintptr_t unusual = ffn_float_mode();
    const uint64_t in_caller = digest_of_run(&p, &context);
    restored = ffn_float_mode() == unusual;
    ffn_set_float_mode(usual);

    context.threads = 4;
    context.parallel_for = run_in_unusual_float_mode;
    context.user_data = &restored;
    const uint64_t in_workers = digest_of_run(&p, &context);
    EXPECT_THAT(expected && in_caller == expected && in_workers == expected && restored, "%s depends on the mode",
                operation_names[spec.op]);
    problem_free(&p);
  }
}

enum { PAINTED_BYTES = 4 << 20, PAINT = 0xa5, DRIVER_STACK_BYTES = 40 << 10 };

typedef struct {
  problem_arguments arguments;
  const char *top;
  ffn_status status;
} stack_probe;

static void *call_on_painted_stack(void *data) {
  stack_probe *probe = data;
  probe->top = __builtin_frame_address(0);
  probe->status = problem_invoke(&probe->arguments, &test_context, NULL);
  return NULL;
}

static int64_t stack_taken_by(const problem *p, unsigned char *stack) {
  stack_probe probe;
  pthread_attr_t attributes;
  pthread_t thread = 0;
  problem_fill_arguments(p, &probe.arguments);
  memset(stack, PAINT, PAINTED_BYTES);
  if (pthread_attr_init(&attributes) || pthread_attr_setstack(&attributes, stack, PAINTED_BYTES) ||
      pthread_create(&thread, &attributes, call_on_painted_stack, &probe) || pthread_join(thread, NULL))
    die("could not start a thread");
  pthread_attr_destroy(&attributes);
  EXPECT_OK(probe.status);
  while (*stack == PAINT) stack++;
  return probe.top - (const char *)stack;
}

TEST(process, every_operation_fits_the_stated_stack, ON_BOTH | NATIVE) {
  const int64_t limit = FFN_STACK_BYTES + (test_context.device == FFN_DEVICE_GPU ? DRIVER_STACK_BYTES : 0);
  unsigned char *stack = allocate_or_die(PAINTED_BYTES);
  int64_t most = 0;
  for (operation op = 0; op < OP_COUNT; op++)
    FOR_EACH (int64_t, m, 1, 40)
      FOR_EACH (weight_layout, layout, LAYOUT_SEPARATE, LAYOUT_TRANSPOSED) {
        problem_spec spec = test_spec(op, m, 192, 64);
        spec.layout = layout;
        if (op == OP_ROUTE) spec.experts = FFN_MAX_EXPERTS;
        problem p = problem_new(test_context.device, spec);
        const int64_t taken = stack_taken_by(&p, stack);
        EXPECT_THAT(taken <= limit, "%s takes %lld bytes of stack", operation_names[op], (long long)taken);
        most = ffn_max(most, taken);
        problem_free(&p);
      }
  FOR_EACH (ffn_dtype, format, FFN_INT4, FFN_AWQ, FFN_FP8, FFN_NF4, FFN_Q4_K, FFN_Q6_K)
    FOR_EACH_X_ROUNDING (rounding)
      FOR_EACH (int64_t, m, 1, 60) {
        problem_spec spec = quantized_spec(OP_MOE_BLOCK, format, m, 128, 128);
        spec.norm = NORM_RMS;
        spec.x_rounding = rounding;
        problem p = problem_new(test_context.device, spec);
        const int64_t taken = stack_taken_by(&p, stack);
        EXPECT_THAT(taken <= limit, "%s takes %lld bytes of stack", ffn_dtype_name(format, NULL), (long long)taken);
        most = ffn_max(most, taken);
        problem_free(&p);
      }
  printf("most bytes of stack: %lld\n", (long long)most);
  free(stack);
}
