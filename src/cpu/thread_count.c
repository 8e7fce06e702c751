#define _GNU_SOURCE  // for sched_getaffinity
#include "cpu/thread_count.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/backend.h"
#include "cpu/clock.h"
#include "cpu/openmp.h"
#include "cpu/quota.h"

enum { SURVEY_NANOSECONDS = 250000000 };

static _Atomic int quota, requested;  // 0 for none
static _Atomic int64_t next_survey;
static _Atomic int fewest;

void ffn_cpu_survey(void) {
  const char *variable = next_survey ? NULL : getenv("OMP_NUM_THREADS");  // once, as OpenMP does
  if (variable) requested = (int)ffn_min(ffn_max(strtol(variable, NULL, 10), 0), FFN_MAX_THREADS);
  quota = ffn_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
  ffn_openmp_look_up();
  next_survey = ffn_nanoseconds(CLOCK_MONOTONIC_COARSE) + SURVEY_NANOSECONDS;
}

void ffn_cpu_survey_if_due(bool may_allocate) {
  if (next_survey == 0 || (may_allocate && ffn_nanoseconds(CLOCK_MONOTONIC_COARSE) > next_survey)) ffn_cpu_survey();
}

static int allowed_cores(void) {
  const int of_openmp = ffn_openmp_cores();  // it may have bound this thread to just one of them
  if (of_openmp) return of_openmp;
  cpu_set_t mask;
  return sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : (int)sysconf(_SC_NPROCESSORS_ONLN);
}

int ffn_cpu_default_threads(void) {
  const int of_openmp = ffn_openmp_threads();
  const int limits[] = {allowed_cores(), quota, of_openmp ? of_openmp : requested};
  int threads = FFN_MAX_THREADS;
  for (int i = 0; i < FFN_COUNT(limits); i++)
    if (limits[i] > 0 && limits[i] < threads) threads = limits[i];

  int lowest = fewest;
  while ((lowest == 0 || threads < lowest) && !atomic_compare_exchange_weak(&fewest, &lowest, threads)) continue;
  return threads;
}

int ffn_cpu_fewest_default_threads(void) { return fewest ? fewest : ffn_cpu_default_threads(); }
