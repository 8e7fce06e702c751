#define _GNU_SOURCE  // for dladdr
#include "team.h"

#include <dlfcn.h>
#include <stdatomic.h>

#include "ggml-backend.h"

// GOMP_parallel, which is what GCC compiles `omp parallel` to. LLVM's and Intel's runtimes have it too.
static union {
  void *address;
  void (*function)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
} parallel;

// The back end may be a library that was itself loaded privately, so the search starts from there.
bool team_find(void) {
  ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
  Dl_info home;
  void *library = cpu && dladdr(cpu, &home) ? dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  parallel.address = library ? dlsym(library, "GOMP_parallel") : NULL;
  return parallel.address;
}

typedef struct {
  ffn_task task;
  void *task_data;
  int64_t count;
  _Atomic int64_t next;
} task_queue;

static void take_tasks(void *data) {
  task_queue *queue = data;
  for (int64_t task = 0; (task = atomic_fetch_add(&queue->next, 1)) < queue->count;)
    queue->task(task, task + 1, queue->task_data);
}

// The team is always whole, because libgomp ends and restarts threads whenever its size changes.
void team_run(void *threads, int64_t count, ffn_task task, void *task_data) {
  task_queue queue = {.task = task, .task_data = task_data, .count = count};
  parallel.function(take_tasks, &queue, (unsigned)*(const int32_t *)threads, 0);
}
