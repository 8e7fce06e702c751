#define _GNU_SOURCE  // for RTLD_DEFAULT
#include "cpu/openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef void any_function(void);
typedef int count_function(void);
// What GCC compiles `omp parallel` to. LLVM's and Intel's runtimes have it too.
typedef void parallel_function(void (*task)(void *), void *data, unsigned threads, unsigned flags);

static count_function *_Atomic get_cores, *_Atomic get_threads, *_Atomic get_team_size, *_Atomic get_own_number;
static parallel_function *_Atomic parallel;

static any_function *find(const char *name) {
  const union {
    void *address;
    any_function *function;
  } found = {dlsym(RTLD_DEFAULT, name)};
  if (!found.address) dlerror();
  return found.function;
}

void ffn_openmp_look_up(void) {
  if (parallel) return;
  get_cores = (count_function *)find("omp_get_num_procs");
  get_threads = (count_function *)find("omp_get_max_threads");
  get_own_number = (count_function *)find("omp_get_thread_num");
  get_team_size = (count_function *)find("omp_get_num_threads");
  if (get_cores && get_threads && get_own_number && get_team_size)
    parallel = (parallel_function *)find("GOMP_parallel");
}

int ffn_openmp_cores(void) { return parallel ? get_cores() : 0; }
int ffn_openmp_threads(void) { return parallel ? get_threads() : 0; }

// GCC's runtime does not notice a fork: in the child, it would wait for ever for the parent's threads.
static bool may_be_inherited;
static void note_fork(void) { may_be_inherited = true; }

// Linux marks a process from its fork until it starts another program.
static bool is_forked_child(void) {
  enum { FIELDS_FROM_NAME_TO_FLAGS = 7, FORKED_WITHOUT_EXEC = 0x40 };
  char line[256] = "";
  FILE *file = fopen("/proc/self/stat", "re");
  if (!file) return false;
  const char *field = fread(line, 1, sizeof line - 1, file) ? strrchr(line, ')') : NULL;
  fclose(file);
  for (int i = 0; field && i < FIELDS_FROM_NAME_TO_FLAGS; i++) field = strchr(field + 1, ' ');
  return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}

// The library may itself be loaded after the fork.
__attribute__((constructor)) static void watch_for_forks(void) {
  ffn_openmp_look_up();
  may_be_inherited = parallel && is_forked_child();
  pthread_atfork(NULL, NULL, note_fork);
}

// Of the size that the runtime may have been told to use: a number, in KiB unless a letter follows.
static bool has_room_for_stacks(int threads) {
  const char *stack_size = getenv("OMP_STACKSIZE");
  if (!stack_size) stack_size = getenv("GOMP_STACKSIZE");
  char *unit = NULL;
  const size_t size = stack_size ? strtoul(stack_size, &unit, 10) : 0;
  if (size == 0) return true;
  unit += strspn(unit, " ");
  const int shift = !*unit ? 10 : strchr("bB", *unit) ? 0 : strchr("mM", *unit) ? 20 : strchr("gG", *unit) ? 30 : 10;
  const size_t bytes = (size_t)threads * (size << shift);
  void *stacks = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return stacks != MAP_FAILED && munmap(stacks, bytes) == 0;
}

typedef struct {
  ffn_thread_task *task;
  void *data;
  int workers;
} team_job;

// The runtime may make a smaller team than it was asked for.
static void run_in_team(void *data) {
  const team_job *job = data;
  for (int worker = get_own_number(); worker < job->workers; worker += get_team_size()) job->task(job->data, worker);
}

bool ffn_openmp_run(int threads, int workers, ffn_thread_task *task, void *data) {
  if (!parallel || may_be_inherited) return false;
  // A runtime ends the process if it cannot start a thread, so try that first. It keeps each caller's last team.
  static _Thread_local int last_team = 1;
  const int added = threads - last_team;
  if (added > 0 && !(has_room_for_stacks(added) && ffn_pool_has_room_for(added))) return false;
  last_team = threads;
  parallel(run_in_team, &(team_job){task, data, workers}, (unsigned)threads, 0);
  return true;
}
