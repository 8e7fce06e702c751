#define _GNU_SOURCE  // for sched_getaffinity
#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "core/common.h"
#include "cpu/quota.h"

enum { MAX_WORKERS = 1024 };

static int allowed_threads;
static pthread_once_t counted = PTHREAD_ONCE_INIT;

static void count_threads(void) {
  int64_t threads = sysconf(_SC_NPROCESSORS_ONLN);
#if defined(_OPENMP)
  threads = omp_get_num_procs();  // the mask as it was before OpenMP bound this thread to one place
#elif defined(__linux__)
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) threads = CPU_COUNT(&mask);
#endif
  const int quota = ffn_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
  allowed_threads = (int)ffn_max(ffn_min(threads, quota ? ffn_min(quota, MAX_WORKERS) : MAX_WORKERS), 1);
}

int ffn_cpu_default_threads(void) {
  pthread_once(&counted, count_threads);
#ifdef _OPENMP
  return (int)ffn_min(allowed_threads, omp_get_max_threads());
#else
  return allowed_threads;
#endif
}

// Each worker takes the next item that nobody has, so that a slow core holds nobody up.
typedef struct {
  ffn_cpu_work work;
  void *job;
  int64_t count;
  _Atomic int64_t next_item;
  _Atomic int next_worker;
} item_queue;

static void *drain(void *data) {
  item_queue *queue = data;
  const int worker = atomic_fetch_add(&queue->next_worker, 1);
  for (int64_t item = 0; (item = atomic_fetch_add(&queue->next_item, 1)) < queue->count;)
    queue->work(queue->job, item, worker);
  return NULL;
}

static void drain_as_task(int64_t begin, int64_t end, void *queue) {
  if (begin < end) drain(queue);
}

// Threads that cannot be started leave their share to the others.
static void drain_on_new_threads(item_queue *queue, int workers) {
  pthread_t threads[MAX_WORKERS];
  int started = 0;
  while (started < workers - 1 && pthread_create(&threads[started], NULL, drain, queue) == 0) started++;
  drain(queue);
  while (started > 0) pthread_join(threads[--started], NULL);
}

#ifdef _OPENMP
// OpenMP's pool does not survive a fork: a child that used it would wait for ever.
static bool forked;
static void note_fork(void) { forked = true; }
__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, note_fork); }
#endif

void ffn_cpu_parallel(const ffn_context *context, int workers, int64_t count, ffn_cpu_work work, void *job) {
  item_queue queue = {.work = work, .job = job, .count = count};
  workers = (int)ffn_min(workers, count);
  if (workers <= 1) {
    for (int64_t item = 0; item < count; item++) work(job, item, 0);
  } else if (context->parallel_for) {
    context->parallel_for(context->user_data, workers, drain_as_task, &queue);
#ifdef _OPENMP
  } else if (!forked) {
    // The team is always whole, because libgomp ends and restarts threads whenever its size changes.
#pragma omp parallel num_threads(context->threads)
    if (omp_get_thread_num() < workers) drain(&queue);
#endif
  } else {
    drain_on_new_threads(&queue, workers);
  }
}
