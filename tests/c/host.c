// What does not depend on a tier.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cpu/quota.h"
#include "tests/c/test.h"

// This comes first: the library asks Linux only once, and no earlier test has let it.
TEST(host, amx_is_done_without_when_linux_refuses_it, ONCE) {
  const pid_t child = fork();
  if (child == 0) {
    static char too_small_for_tiles[8192];
    const stack_t signal_stack = {.ss_sp = too_small_for_tiles, .ss_size = sizeof too_small_for_tiles};
    const ffn_context one_thread = {.size = sizeof one_thread, .threads = 1};  // qemu aborts if a child starts more
    ffn_device_info info = {.size = sizeof info};
    bool failed = sigaltstack(&signal_stack, NULL) || ffn_describe_device(NULL, &info) || info.tier == FFN_TIER_AMX;
    for (operation op = 0; op < OP_COUNT && !failed; op++) {
      const problem p = problem_new(FFN_DEVICE_CPU, test_spec(op, 40, 48, 64));
      failed = problem_run(&p, &one_thread) || problem_check(&p, 1e6);
    }
    _exit(failed);
  }
  int status = -1;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

#if defined(__x86_64__)
static bool has_claimed_amx(void) {
  enum { GET_PERMISSIONS = 0x1022, TILE_DATA = 18 };
  uint64_t permitted = 0;
  return syscall(SYS_arch_prctl, GET_PERMISSIONS, &permitted) == 0 && permitted >> TILE_DATA & 1;
}

// This comes next, for the same reason. Where there is no AMX, the second half shows that nothing claims it.
TEST(host, only_a_call_that_uses_amx_asks_for_it, ONCE) {
  const pid_t child = fork();
  if (child == 0) {
    const ffn_context one_thread = {.size = sizeof one_thread, .threads = 1};
    bool failed = false;
    for (int kind = 0; kind < 2 * OP_COUNT; kind++) {
      problem_spec spec = test_spec((operation)(kind / 2), kind % 2 ? 1 : 40, 48, 64);
      if (spec.m > 1) spec.dtype = spec.addend_dtype = FFN_FLOAT32;
      const problem p = problem_new(FFN_DEVICE_CPU, spec);
      failed = failed || problem_run(&p, &one_thread) || has_claimed_amx();
    }
    const problem p = problem_new(FFN_DEVICE_CPU, test_spec(OP_LINEAR, 40, 48, 64));
    failed = failed || problem_run(&p, &one_thread);
    const bool claimed = has_claimed_amx();
    ffn_device_info info = {.size = sizeof info};
    _exit(failed || ffn_describe_device(NULL, &info) || claimed != (info.tier == FFN_TIER_AMX));
  }
  int status = -1;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
}
#endif

static const char *path_in(const char *root, const char *name) {
  static char path[256];
  snprintf(path, sizeof path, "%s/%s", root, name);
  return path;
}

static void write_file(const char *root, const char *name, const char *text) {
  FILE *file = fopen(path_in(root, name), "w");
  if (!file || fputs(text, file) < 0 || fclose(file)) die("could not write %s", path_in(root, name));
}

static int quota_under(const char *root) { return ffn_cpu_quota(path_in(root, "membership"), root); }

TEST(host, cgroup_quotas, ONCE) {
  char root[] = "/tmp/ffnkit-cgroup-XXXXXX";
  if (!EXPECT(mkdtemp(root))) return;
  const char *folders[] = {"pod", "pod/app", "cpu", "cpu/job", "cpu/job/step"};
  for (int i = 0; i < COUNT(folders); i++) EXPECT(mkdir(path_in(root, folders[i]), 0700) == 0);
  EXPECT(quota_under(root) == 0);

  write_file(root, "membership", "0::/pod/app\n");
  write_file(root, "pod/app/cpu.max", "max 100000\n");
  EXPECT(quota_under(root) == 0);
  write_file(root, "pod/app/cpu.max", "450000 100000\n");
  EXPECT(quota_under(root) == 4);
  write_file(root, "pod/cpu.max", "50000 100000\n");
  EXPECT(quota_under(root) == 1);

  // Version 1 in a container, where the group's own folder is mounted as the root.
  write_file(root, "membership", "4:cpuset:/pod\n3:cpu,cpuacct:/docker/abc\n");
  write_file(root, "cpu/cpu.cfs_period_us", "100000\n");
  write_file(root, "cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT(quota_under(root) == 0);
  write_file(root, "cpu/cpu.cfs_quota_us", "300000\n");
  EXPECT(quota_under(root) == 3);

  // A subgroup of that, whose folder lacks the container's part of the path.
  write_file(root, "membership", "3:cpu,cpuacct:/docker/abc/job/step\n");
  write_file(root, "cpu/job/cpu.cfs_period_us", "100000\n");
  write_file(root, "cpu/job/cpu.cfs_quota_us", "200000\n");
  EXPECT(quota_under(root) == 2);

  const char *made[] = {"membership",
                        "cpu/job/cpu.cfs_period_us",
                        "cpu/job/cpu.cfs_quota_us",
                        "cpu/job/step",
                        "cpu/job",
                        "pod/app/cpu.max",
                        "pod/cpu.max",
                        "cpu/cpu.cfs_period_us",
                        "cpu/cpu.cfs_quota_us",
                        "pod/app",
                        "pod",
                        "cpu",
                        ""};
  for (int i = 0; i < COUNT(made); i++) EXPECT(remove(path_in(root, made[i])) == 0);
}

TEST(host, a_null_context_is_the_cpu, ONCE) {
  problem p = problem_new(FFN_DEVICE_CPU, (problem_spec){.op = OP_MLP, .dtype = FFN_FLOAT16, .m = 2, .n = 50, .k = 30});
  if (EXPECT_OK(problem_run(&p, NULL))) expect_right(&p);
  problem_free(&p);
  ffn_device_info info = {.size = sizeof info};
  EXPECT_OK(ffn_describe_device(NULL, &info));
  EXPECT(info.cores >= 1 && info.cores <= sysconf(_SC_NPROCESSORS_ONLN) && info.tier < FFN_TIER_PORTABLE);
}

TEST(host, an_absent_gpu_says_why, ONCE) {
  const ffn_context context = {.size = sizeof context, .device = FFN_DEVICE_GPU, .device_index = 63};
  ffn_device_info info = {.size = sizeof info};
  EXPECT(ffn_describe_device(&context, &info) == FFN_NO_DEVICE);
  EXPECT(strstr(ffn_last_error(), "63"));
}

static void *fail_on_another_thread(void *unused) {
  ffn_linear(&(ffn_context){0}, NULL);
  return unused;
}

TEST(host, each_thread_has_its_own_last_error, ONCE) {
  pthread_t other = 0;
  EXPECT(ffn_linear(NULL, NULL) == FFN_INVALID_ARGUMENT);
  EXPECT(pthread_create(&other, NULL, fail_on_another_thread, NULL) == 0 && pthread_join(other, NULL) == 0);
  EXPECT(strcmp(ffn_last_error(), "args: expected a pointer, got NULL") == 0);
}
